// The rows of a buffer, the handles that name them, and the links between them.
//
// Layout: size() rows of one stride, with no holes: a row is only ever removed to make way for
// another. A handle is (generation << slot_bits) | slot.
// Invariants: those of step.hpp. A slot's generation rises with each new step, and across clear().
// Whoever changes a stored row marks it in `changed`, or checkpoints miss it. Linking and unlinking
// do so, which covers every insertion: a slot is either new, or has been unlinked.
// Complexity: O(1), but for clear() and by_age().
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/changed_rows.hpp"
#include "base/paged_array.hpp"
#include "replay/step.hpp"

namespace ecore::replay {

class StepTable {
 public:
  StepTable(size_t capacity, size_t stride, size_t header, ScratchFolder* folder)
      : bytes_(checked_product(capacity, stride), Addresses::at_once, folder),
        capacity_(capacity),
        stride_(stride),
        header_(header),
        slot_bits_(bits_for(capacity)) {}

  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  bool full() const { return size_ == capacity_; }
  size_t nbytes() const { return bytes_.nbytes(); }

  size_t stride() const { return stride_; }
  const uint8_t* end() const { return bytes_.end(); }
  uint8_t* data() { return bytes_.data(); }
  uint8_t* row(Slot slot) { return &bytes_[slot * stride_]; }
  const uint8_t* row(Slot slot) const { return &bytes_[slot * stride_]; }
  Step& operator[](Slot slot) { return *reinterpret_cast<Step*>(row(slot) + header_); }
  const Step& operator[](Slot slot) const { return step(row(slot)); }
  const Step& step(const uint8_t* row) const {
    return *reinterpret_cast<const Step*>(row + header_);
  }

  int64_t handle(Slot slot) const { return handle(slot, (*this)[slot].generation); }
  int64_t handle(Slot slot, uint32_t generation) const {
    return static_cast<int64_t>(generation) << slot_bits_ | slot;
  }

  // The slot that a handle would name, whether or not it is live.
  size_t slot_of(int64_t handle) const { return handle & ((int64_t{1} << slot_bits_) - 1); }

  // kNoSlot for a stale handle, or any other number.
  Slot find(int64_t handle) const {
    const size_t slot = slot_of(handle);
    return slot < size_ && this->handle(slot) == handle ? slot : kNoSlot;
  }

  bool is_older(Slot a, Slot b) const {
    const int64_t first = (*this)[a].serial, second = (*this)[b].serial;
    return first < second || (first == second && a < b);
  }

  void reserve(size_t size) { bytes_.reserve(size * stride_); }

  void resize(size_t size) {
    bytes_.grow(size * stride_);
    size_ = size;
  }

  void link(Slot before, Slot after) {
    changed.mark(before);
    (*this)[before].next = after;
    (*this)[after].previous = before;
    if (!(*this)[after].is(kFirst)) (*this)[before].flags |= kContinues;
  }

  void unlink(Slot slot) {
    Step& step = (*this)[slot];
    changed.mark(slot);
    if (step.next != kNoSlot) (*this)[step.next].previous = kNoSlot;
    if (step.previous != kNoSlot) {
      changed.mark(step.previous);
      (*this)[step.previous].next = kNoSlot;
      (*this)[step.previous].flags &= ~kContinues;
    }
    step.previous = step.next = kNoSlot;
    step.flags &= ~kContinues;
  }

  // The slots of the steps that pass a test, oldest first.
  template <class Test>
  std::vector<Slot> by_age(Test&& test) const {
    std::vector<Slot> slots;
    for (Slot slot = 0; slot < size_; ++slot) {
      if (test((*this)[slot])) slots.push_back(slot);
    }
    const auto older = [this](Slot a, Slot b) { return (*this)[a].serial < (*this)[b].serial; };
    // The slots of a plain ring are already in order, but for one rotation.
    std::rotate(slots.begin(), std::is_sorted_until(slots.begin(), slots.end(), older),
                slots.end());
    if (!std::is_sorted(slots.begin(), slots.end(), older)) {
      std::stable_sort(slots.begin(), slots.end(), older);
    }
    return slots;
  }

  std::vector<Slot> by_age() const {
    return by_age([](const Step&) { return true; });
  }

  void clear() {
    for (Slot slot = 0; slot < size_; ++slot) {
      first_generation = std::max(first_generation, (*this)[slot].generation + 1);
    }
    bytes_.clear();
    changed.mark_all();
    size_ = 0;
  }

  uint32_t first_generation = 0;  // That of a slot's first step since the last clear().
  int64_t next_serial = 0;
  ChangedRows changed;

 private:
  PagedArray<uint8_t> bytes_;
  size_t capacity_;
  size_t stride_;
  size_t header_;
  size_t size_ = 0;
  int slot_bits_;
};

}  // namespace ecore::replay
