// Draws from any sampler's own distribution, restricted to a subset of the steps.
//
// The sampler proposes steps, and those outside the subset are rejected. Once that looks slower
// than listing the subset, the rest of the batch is drawn from the list. Both give each step its
// exact chance, so mixing them does too. Draws are independent or distinct, but never stratified.
// Complexity: the lesser of the two, O(count / the subset's share of the mass) and O(its list).
#pragma once

#include <vector>

#include "replay/subset.hpp"

namespace ecore::replay {

template <class AnyOneSampler>
class RestrictedDraw {
 public:
  RestrictedDraw(const AnyOneSampler& sampler, const Subset& subset, Random& random)
      : sampler_(sampler), subset_(subset), random_(random), distinct_(sampler.is_distinct()) {}

  void operator()(int64_t* slots, size_t count) {
    if (distinct_) seen_.reset(count);
    const size_t found = by_rejection(slots, count);
    if (found < count) from_list(slots, found, count);
    if (distinct_) shuffle(random_, slots, count);  // The heaviest steps tend to come first.
  }

 private:
  // Returns how many it found.
  size_t by_rejection(int64_t* slots, size_t count) {
    const size_t cost = subset_.listing_cost();
    if (cost == 0) return 0;
    const double budget = count + cost / AnyOneSampler::kProposalCost;
    size_t found = 0, tried = 0;
    int64_t proposed[kDrawBlock];
    while (found < count) {
      const double needed = (count - found) * (tried + 1.0) / (found + 1.0);
      if (tried + needed > budget) break;
      const size_t block = std::min<double>(kDrawBlock, std::ceil(needed));
      if (!sampler_.propose(random_, subset_.range(), subset_.pinned_only(), proposed, block))
        break;
      tried += block;
      for (size_t i = 0; i < block && found < count; ++i) {
        slots[found] = proposed[i];
        found += subset_.contains(proposed[i]) && (!distinct_ || seen_.insert(proposed[i]));
      }
    }
    return found;
  }

  // Fills the slots from `found` on.
  void from_list(int64_t* slots, size_t found, size_t count) {
    const std::vector<int64_t> listed = subset_.list();
    if (listed.empty())
      throw std::invalid_argument("cannot sample: there is no " + subset_.describe());
    std::vector<double> masses(listed.size());
    for (size_t i = 0; i < listed.size(); ++i) {
      masses[i] = distinct_ && seen_.contains(listed[i]) ? 0 : sampler_.mass(listed[i]);
    }
    SumTree tree(listed.size());
    tree.assign(0, masses.data(), masses.size());
    if (tree.root() == 0 && found == 0) {
      throw std::invalid_argument("cannot sample: every " + subset_.describe() + " has priority 0");
    }
    if (distinct_) {
      DistinctScratch scratch;
      require_distinct(count,
                       found + draw_distinct(random_, tree, slots + found, count - found, scratch));
    } else {
      draw_by_mass(random_, tree, Draw::independent, slots + found, count - found);
    }
    for (size_t i = found; i < count; ++i) slots[i] = listed[slots[i]];
  }

  const AnyOneSampler& sampler_;
  const Subset& subset_;
  Random& random_;
  bool distinct_;
  SeenSet seen_;
};

}  // namespace ecore::replay
