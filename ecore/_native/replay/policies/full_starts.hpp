// The steps from which a sequence of a given shape is valid at every position.
//
// Layout: one bit for each slot, and for each stream the trailing window of its newest steps. It is
// built at the first draw that needs it, and follows every write from then on. It is derived, and
// no draw depends on when it was built.
// Invariant: a bit is set exactly when its step has burn_in joined steps before it and length - 1
// after it.
// Complexity: O(n) to build, O(1) an insert, and O(burn_in + length) a removal at worst.
#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include "base/paged_array.hpp"
#include "replay/policies/policy.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

struct SequenceShape {
  size_t length = 0;  // 0 stands for no sequence.
  size_t burn_in = 0;
  bool cross_episodes = false;

  size_t span() const { return burn_in + length; }
  // The steps that such a sequence has on either side of this one, or kNoSlot.
  Slot before(const Step& step) const {
    return cross_episodes || !step.is(kFirst) ? step.previous : kNoSlot;
  }
  Slot after(const Step& step) const {
    return cross_episodes || step.is(kContinues) ? step.next : kNoSlot;
  }
  bool operator==(const SequenceShape& other) const {
    return length == other.length && burn_in == other.burn_in &&
           cross_episodes == other.cross_episodes;
  }
};

class FullStarts {
 public:
  FullStarts(const StepTable& table, SequenceShape shape, size_t streams)
      : table_(table), shape_(shape), words_(table.capacity() / 64 + 1), windows_(streams) {
    words_.grow(words_.max_size());
    for (Slot slot : table.by_age()) on_insert(slot);
  }

  const SequenceShape& shape() const { return shape_; }
  size_t size() const { return size_; }
  size_t nbytes() const { return words_.nbytes() + windows_.size() * sizeof(Window); }
  bool contains(Slot slot) const { return words_[slot / 64] >> slot % 64 & 1; }

  // Visits them in the order of their slots.
  template <class Visit>
  void for_each(Visit&& visit) const {
    for (size_t word = 0; word <= table_.size() / 64; ++word) {
      for (uint64_t bits = words_[word]; bits != 0; bits &= bits - 1) {
        visit(static_cast<Slot>(64 * word + lowest_bit(bits)));
      }
    }
  }

  void on_insert(Slot slot) {
    Window& window = windows_[table_[slot].stream];
    if (window.steps > 0 && window.last == shape_.before(table_[slot])) {
      slide(window, slot);
    } else {
      window = window_up_to(slot);
    }
    if (window.steps == shape_.span()) set(window.start, true);
  }

  void on_remove(Slot slot) {
    Window& window = windows_[table_[slot].stream];
    if (window.steps > 0 && !table_.is_older(slot, window.first)) window.steps = 0;
    Slot earlier = slot, later = slot;
    for (size_t i = 0; i < shape_.length && earlier != kNoSlot; ++i) {
      set(earlier, false);
      earlier = shape_.before(table_[earlier]);
    }
    for (size_t i = 0; i < shape_.burn_in; ++i) {
      if ((later = shape_.after(table_[later])) == kNoSlot) break;
      set(later, false);
    }
  }

 private:
  // Up to span() joined steps. `start` is length - 1 before the last, or else is the first.
  struct Window {
    Slot first = kNoSlot, start = kNoSlot, last = kNoSlot;
    size_t steps = 0;  // With 0, the slots mean nothing.
  };

  Window window_up_to(Slot last) const {
    Window window{last, last, last, 1};
    for (; window.steps < shape_.span(); ++window.steps) {
      const Slot before = shape_.before(table_[window.first]);
      if (before == kNoSlot) break;
      window.first = before;
      if (window.steps < shape_.length) window.start = before;
    }
    return window;
  }

  void slide(Window& window, Slot last) const {
    window.last = last;
    if (window.steps >= shape_.length) window.start = table_[window.start].next;
    if (window.steps == shape_.span()) {
      window.first = table_[window.first].next;
    } else {
      ++window.steps;
    }
  }

  void set(Slot slot, bool is_full) {
    if (contains(slot) == is_full) return;
    words_[slot / 64] ^= uint64_t{1} << slot % 64;
    is_full ? ++size_ : --size_;
  }

  const StepTable& table_;
  SequenceShape shape_;
  PagedArray<uint64_t> words_;
  std::vector<Window> windows_;
  size_t size_ = 0;
};

// Keeps the full starts of the few shapes that were drawn last.
class RecentFullStarts : public Policy {
 public:
  // Calls draw(the full starts of this shape). If that throws, nothing has changed.
  template <class Draw>
  void use(const StepTable& table, SequenceShape shape, size_t streams, Draw draw) {
    const auto found = std::find_if(kept_.begin(), kept_.end(),
                                    [&](const FullStarts& one) { return one.shape() == shape; });
    if (found == kept_.end()) {
      std::list<FullStarts> built;
      draw(built.emplace_front(table, shape, streams));
      kept_.splice(kept_.begin(), built);
      if (kept_.size() > kMaxKept) kept_.pop_back();
    } else {
      draw(*found);
      kept_.splice(kept_.begin(), kept_, found);
    }
  }

  void on_insert(Slot slot) {
    for (FullStarts& one : kept_) one.on_insert(slot);
  }
  void on_remove(Slot slot) {
    for (FullStarts& one : kept_) one.on_remove(slot);
  }
  void clear() { kept_.clear(); }
  size_t nbytes() const {
    size_t bytes = 0;
    for (const FullStarts& one : kept_) bytes += one.nbytes();
    return bytes;
  }

 private:
  static constexpr size_t kMaxKept = 16;
  std::list<FullStarts> kept_;  // The most recently used comes first.
};

}  // namespace ecore::replay
