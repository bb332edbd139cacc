// The list of samplers. A new one is included and named here, and nowhere else in the core.
#pragma once

#include <variant>

#include "replay/samplers/by_episode.hpp"
#include "replay/samplers/prioritized.hpp"
#include "replay/samplers/uniform.hpp"

namespace ecore::replay {

using AnySampler = std::variant<UniformSampler, PrioritizedSampler, EpisodeSampler>;

// Calls `use` with a null pointer to the type of sampler that the settings name.
template <size_t kIndex = 0, class Use>
auto with_sampler_type(const Settings& settings, Use use) {
  using Type = std::variant_alternative_t<kIndex, AnySampler>;
  if (settings.is("kind", Type::kKind)) return use(static_cast<Type*>(nullptr));
  if constexpr (kIndex + 1 < std::variant_size_v<AnySampler>) {
    return with_sampler_type<kIndex + 1>(settings, use);
  } else {
    throw std::invalid_argument("no sampler is of the kind " + settings.words.at("kind"));
  }
}

inline AnySampler new_sampler(const Settings& settings, StoredSteps steps) {
  return with_sampler_type(settings, [&](auto* type) {
    return AnySampler(std::remove_pointer_t<decltype(type)>(settings, steps));
  });
}

inline PriorityRule priority_rule(const Settings& settings) {
  return with_sampler_type(
      settings, [&](auto* type) { return std::remove_pointer_t<decltype(type)>::rule(settings); });
}

}  // namespace ecore::replay
