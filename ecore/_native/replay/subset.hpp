// The stored steps that qualify for a draw: the newest, the pinned or unpinned, the full starts.
//
// It is a test for one slot, and a range of slots outside which none passes. It holds no list, and
// is valid only until the buffer changes.
// Complexity: O(1) to make, but O(n) to find the newest steps where slots say nothing of age.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "replay/buffer.hpp"

namespace ecore::replay {

enum class Pinning { any, pinned, unpinned };

class Subset {
 public:
  // All the steps, or with a `newest` above 0 the newest so many.
  Subset(const Buffer& buffer, size_t newest) : buffer_(buffer), range_{0, buffer.size()} {
    if (newest == 0 || newest >= buffer.size()) return;
    newest_ = newest;
    // Serials count the inserts, so this is right if none of the newest inserts has been evicted.
    least_serial_ = buffer.table.next_serial - static_cast<int64_t>(newest);
    if (buffer.eviction || !find_range_in_ring()) find_least_serial();
  }

  Subset& with_full_starts(const FullStarts* starts) {
    starts_ = starts;
    return *this;
  }

  Subset& with_pinning(Pinning pinning, PinnedSteps* pinned) {
    pinning_ = pinning;
    if (pinning != Pinning::unpinned || !pinned || pinned->size() == buffer_.size()) return *this;
    // Demonstrations usually come first, and may be most of the buffer.
    const size_t first = pinned->next_unpinned(0);
    if (buffer_.size() - first < range_.size) range_ = {first, buffer_.size() - first};
    return *this;
  }

  SlotRange range() const { return range_; }
  bool pinned_only() const { return pinning_ == Pinning::pinned; }

  bool contains(Slot slot) const {
    if (starts_ && !starts_->contains(slot)) return false;
    if (newest_ > 0 && buffer_.table[slot].serial < least_serial_) return false;
    if (pinning_ == Pinning::any) return true;
    return (buffer_.pinned && buffer_.pinned->contains(slot)) == pinned_only();
  }

  // About how many slots list() looks at.
  size_t listing_cost() const { return std::min({range_.size, starts_cost(), pinned_cost()}); }

  // Their order depends only on what the buffer holds.
  std::vector<int64_t> list() const {
    std::vector<int64_t> slots;
    const auto consider = [&](Slot slot) {
      if (contains(slot)) slots.push_back(slot);
    };
    if (listing_cost() == range_.size) {
      for (size_t i = 0; i < range_.size; ++i) consider(range_.at(i, buffer_.size()));
    } else if (listing_cost() == starts_cost()) {
      starts_->for_each(consider);
    } else {
      for (size_t rank = 0; rank < buffer_.num_pinned(); ++rank) consider(buffer_.pinned->at(rank));
    }
    return slots;
  }

  // Words for the user, such as "pinned step among the newest 100".
  std::string describe() const {
    std::string text = pinning_ == Pinning::any ? "step"
                       : pinned_only()          ? "pinned step"
                                                : "unpinned step";
    if (newest_ > 0) text += " among the newest " + std::to_string(newest_);
    if (starts_) {
      text +=
          " that starts a full sequence of " + std::to_string(starts_->shape().span()) + " steps";
    }
    return text;
  }

 private:
  size_t starts_cost() const { return starts_ ? starts_->size() + buffer_.size() / 64 : SIZE_MAX; }
  size_t pinned_cost() const { return pinned_only() ? buffer_.num_pinned() : SIZE_MAX; }

  // The newest steps lie just behind the cursor, with only older pinned steps between them.
  bool find_range_in_ring() {
    const size_t size = buffer_.size(), end = buffer_.table.full() ? buffer_.cursor : size;
    const bool none_evicted = newest_ <= size - buffer_.num_pinned();
    if (!none_evicted && buffer_.table.full()) return false;
    for (size_t slots = newest_;; slots = std::min(size, 2 * slots)) {
      const size_t begin = (end + size - slots) % size;
      const Step& step = buffer_.table[begin];
      if (step.serial != least_serial_) {
        if (!none_evicted || buffer_.num_pinned() == 0) return false;
        const bool is_beyond = step.serial < least_serial_ && !step.is(kPinned);
        if (!is_beyond && slots < size) continue;
      }
      range_ = {begin, slots};
      return true;
    }
  }

  void find_least_serial() {
    std::vector<int64_t> serials(buffer_.size());
    for (Slot slot = 0; slot < serials.size(); ++slot) serials[slot] = buffer_.table[slot].serial;
    std::nth_element(serials.begin(), serials.end() - newest_, serials.end());
    least_serial_ = serials[serials.size() - newest_];
  }

  const Buffer& buffer_;
  SlotRange range_;
  size_t newest_ = 0;
  int64_t least_serial_ = 0;
  const FullStarts* starts_ = nullptr;
  Pinning pinning_ = Pinning::any;
};

}  // namespace ecore::replay
