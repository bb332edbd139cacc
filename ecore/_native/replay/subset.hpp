// The stored steps that qualify for a draw: the newest, the pinned or unpinned, the full starts.
//
// It is a test for one slot, and a range of slots outside which none passes. It holds no list, and
// is valid only until the buffer changes.
// Complexity: O(log n) to make, but O(n) to find the newest steps where slots say nothing of age.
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
    if (buffer.eviction || !find_newest_in_ring()) find_least_serial();
    first_rank_ = pinned_before(least_serial_);
  }

  Subset& with_full_starts(const FullStarts* starts) {
    starts_ = starts;
    return *this;
  }

  Subset& with_pinning(Pinning pinning) {
    pinning_ = pinning;
    if (pinning != Pinning::unpinned || num_unpinned() == 0) return *this;
    // Demonstrations usually come first, and may be most of the buffer.
    const size_t first = next_unpinned(0);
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
  size_t listing_cost() const { return std::min(starts_cost(), pinned_cost() + unpinned_cost()); }

  // Their order depends only on what the buffer holds.
  std::vector<int64_t> list() const {
    std::vector<int64_t> slots;
    const auto consider = [&](Slot slot) {
      if (contains(slot)) slots.push_back(slot);
    };
    if (listing_cost() == starts_cost()) {
      starts_->for_each(consider);
      return slots;
    }
    for (size_t i = 0; i < pinned_cost(); ++i) consider(buffer_.pinned->at(first_rank_ + i));
    if (unpinned_cost() == 0) return slots;
    for (size_t i = 0; i < range_.size; ++i) {
      i += slots_to_unpinned(range_.at(i, buffer_.size()));
      if (i < range_.size) consider(range_.at(i, buffer_.size()));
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
  size_t pinned_cost() const {
    return pinning_ == Pinning::unpinned ? 0 : buffer_.num_pinned() - first_rank_;
  }
  size_t unpinned_cost() const {
    return pinned_only() ? 0 : std::min({num_unpinned(), range_.size, most_unpinned_});
  }

  size_t num_unpinned() const { return buffer_.size() - buffer_.num_pinned(); }
  size_t pinned_before(int64_t serial) const {
    return buffer_.pinned ? buffer_.pinned->count_before(serial) : 0;
  }
  // These two need an unpinned step to exist.
  Slot next_unpinned(Slot slot) const {
    return buffer_.pinned ? buffer_.pinned->next_unpinned(slot) : slot;
  }
  size_t slots_to_unpinned(Slot slot) const {
    const Slot found = next_unpinned(slot);
    return found >= slot ? found - slot : found + buffer_.size() - slot;
  }

  // From the cursor on, a ring holds its oldest unpinned step and every step since, in order, with
  // only older pinned steps between them. Returns false for a file whose serials say otherwise.
  bool find_newest_in_ring() {
    const StepTable& table = buffer_.table;
    const size_t size = table.size(), pinned = buffer_.num_pinned();
    const SlotRange ring{table.full() ? buffer_.cursor : 0, size};
    const int64_t oldest =
        pinned == size ? table.next_serial : table[next_unpinned(ring.begin)].serial;
    const size_t in_order = size - pinned_before(oldest);
    if (table.next_serial - oldest != static_cast<int64_t>(in_order)) return false;
    most_unpinned_ = newest_;
    if (newest_ > in_order) {
      least_serial_ = table[buffer_.pinned->at(size - newest_)].serial;
      return true;
    }
    least_serial_ = table.next_serial - static_cast<int64_t>(newest_);
    // They start here, unless older pinned steps lie among them.
    size_t begin = size - newest_;
    if (table[ring.at(begin, size)].serial != least_serial_) {
      for (size_t low = 0; low < begin;) {
        const size_t middle = (low + begin) / 2;
        const size_t next = middle + slots_to_unpinned(ring.at(middle, size));
        if (next < size && table[ring.at(next, size)].serial < least_serial_) {
          low = middle + 1;
        } else {
          begin = middle;
        }
      }
    }
    range_ = {ring.at(begin, size), size - begin};
    return true;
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
  size_t first_rank_ = 0;  // That of the oldest pinned step that is new enough.
  size_t most_unpinned_ = SIZE_MAX;
  const FullStarts* starts_ = nullptr;
  Pinning pinning_ = Pinning::any;
};

}  // namespace ecore::replay
