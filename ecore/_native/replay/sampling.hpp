// Draws the slots of a batch through a channel's sampler, and takes a draw back.
//
// A refused draw throws std::invalid_argument and leaves the random stream as it was.
#pragma once

#include "replay/buffer.hpp"

namespace ecore::replay {

inline void require_steps(const Buffer& buffer, bool pinned_only) {
  require(!pinned_only || buffer.num_pinned() > 0,
          "cannot sample with pinned_only: no step is pinned");
  require(buffer.size() > 0, buffer.num_waiting() == 0
                                 ? "cannot sample from an empty buffer"
                                 : "cannot sample from an empty buffer: its steps are waiting "
                                   "for their episodes to end");
}

// `weights` may be null.
inline void draw(Buffer& buffer, size_t channel, const DrawOptions& wanted, int64_t* slots,
                 float* weights) {
  const auto draw_batch = [&](auto& sampler) {
    sampler.check(wanted);
    require_steps(buffer, wanted.pinned_only);
    if (weights) std::fill_n(weights, wanted.count, 1.0f);
    sampler.draw(buffer.random, wanted, slots, weights);
    ++sampler.batches;
  };
  std::visit(draw_batch, buffer.samplers[channel]);
  buffer.counters.samples += wanted.count;
}

// A draw with hindsight. The user's functions run after it, without the lock, and may fail.
class HindsightDraw {
 public:
  // Call it just before the draw.
  void begin(Buffer& buffer, size_t channel, size_t count) {
    buffer_ = &buffer, channel_ = channel, count_ = count;
    before_ = buffer.random;
  }

  // Call it after the draw. The arguments and the result are those of Hindsight::draw.
  size_t choose_goals(const int64_t* slots, int64_t* positions, int64_t* starts, int64_t* goals) {
    const size_t chosen =
        buffer_->hindsight->draw(buffer_->random, slots, count_, positions, starts, goals);
    after_ = buffer_->random;
    clears_ = buffer_->clears();
    return chosen;
  }

  // Makes it as if the draw had never happened, unless another thread has drawn or cleared since.
  void rewind() {
    if (std::memcmp(&buffer_->random, &after_, sizeof after_) || buffer_->clears() != clears_)
      return;
    buffer_->random = before_;
    buffer_->sampler(channel_).batches -= 1;
    buffer_->counters.samples -= count_;
  }

 private:
  Buffer* buffer_ = nullptr;
  size_t channel_ = 0, count_ = 0;
  Random before_, after_;
  uint64_t clears_ = 0;
};

}  // namespace ecore::replay
