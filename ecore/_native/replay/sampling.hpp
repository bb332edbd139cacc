// Draws the slots of a batch through a channel's sampler, and takes a draw back.
//
// A refused draw throws std::invalid_argument and leaves the random stream as it was.
// Complexity: the sampler's own, or that of restricted_draw.hpp.
#pragma once

#include "replay/buffer.hpp"
#include "replay/restricted_draw.hpp"

namespace ecore::replay {

inline void require_steps(const Buffer& buffer, bool pinned_only) {
  require(!pinned_only || buffer.num_pinned() > 0,
          "cannot sample with pinned_only: no step is pinned");
  require(buffer.size() > 0, buffer.num_waiting() == 0
                                 ? "cannot sample from an empty buffer"
                                 : "cannot sample from an empty buffer: its steps are waiting "
                                   "for their episodes to end");
}

template <class AnyOneSampler>
void draw_restricted(Buffer& buffer, const AnyOneSampler& sampler, const DrawOptions& wanted,
                     const FullStarts* full_starts, Random& random, int64_t* slots) {
  Subset qualifying(buffer, wanted.newest);
  qualifying.with_full_starts(full_starts);
  const auto draw_part = [&](Pinning pinning, size_t begin, size_t end) {
    Subset part = qualifying;
    part.with_pinning(pinning);
    RestrictedDraw<AnyOneSampler>(sampler, part, random)(slots + begin, end - begin);
  };
  if (wanted.pinned_rows < 0) {
    return draw_part(wanted.pinned_only ? Pinning::pinned : Pinning::any, 0, wanted.count);
  }
  draw_part(Pinning::pinned, 0, wanted.pinned_rows);
  draw_part(Pinning::unpinned, wanted.pinned_rows, wanted.count);
}

// `weights` may be null.
inline void draw(Buffer& buffer, size_t channel, const DrawOptions& wanted, int64_t* slots,
                 float* weights) {
  const bool is_restricted =
      wanted.pinned_rows >= 0 || (wanted.newest > 0 && wanted.newest < buffer.size());
  const auto draw_batch = [&](auto& sampler) {
    sampler.check(wanted);
    require_steps(buffer, wanted.pinned_only);
    Random random = buffer.random;
    if (wanted.full.length > 0) {
      RecentFullStarts first_drawn;
      RecentFullStarts& recent = buffer.full_starts ? *buffer.full_starts : first_drawn;
      recent.use(buffer.table, wanted.full, buffer.streams.size(), [&](const FullStarts& starts) {
        draw_restricted(buffer, sampler, wanted, &starts, random, slots);
      });
      if (!buffer.full_starts) buffer.full_starts = std::move(first_drawn);
    } else if (is_restricted) {
      draw_restricted(buffer, sampler, wanted, nullptr, random, slots);
    } else {
      sampler.draw(random, wanted, slots);
    }
    buffer.random = random;
    if (weights) sampler.weigh(wanted, slots, weights);
    ++sampler.batches;
  };
  std::visit(draw_batch, buffer.samplers[channel]);
  buffer.counters.samples += wanted.count;
}

// A draw that can be taken back, because what follows it may fail: reading the batch, or with
// hindsight the user's functions, which run without the lock.
class UndoableDraw {
 public:
  void draw(Buffer& buffer, size_t channel, const DrawOptions& wanted, int64_t* slots,
            float* weights) {
    before_ = buffer.random;
    replay::draw(buffer, channel, wanted, slots, weights);
    buffer_ = &buffer, channel_ = channel, count_ = wanted.count;
    after_ = buffer.random;
    clears_ = buffer.clears();
  }

  // The arguments and the result are those of Hindsight::draw.
  size_t choose_goals(const int64_t* slots, int64_t* positions, int64_t* starts, int64_t* goals) {
    const size_t chosen =
        buffer_->hindsight->draw(buffer_->random, slots, count_, positions, starts, goals);
    after_ = buffer_->random;
    return chosen;
  }

  // Makes it as if the draw had never happened, unless another thread has drawn or cleared since.
  void undo() {
    if (!buffer_ || buffer_->clears() != clears_) return;
    if (std::memcmp(&buffer_->random, &after_, sizeof after_) != 0) return;
    buffer_->random = before_;
    buffer_->sampler(channel_).batches -= 1;
    buffer_->counters.samples -= count_;
  }

 private:
  Buffer* buffer_ = nullptr;  // Null until a draw has succeeded.
  size_t channel_ = 0, count_ = 0;
  Random before_, after_;
  uint64_t clears_ = 0;
};

}  // namespace ecore::replay
