// Where each stored step's plain next_obs is: in the next step's row, as its obs, or in a copy.
//
// A step has a copy only while no stored step repeats its next_obs: at the end of an episode or a
// stream, and where the step after it was evicted or replaced. Frames are shared by their stores.
// Layout: a pool of copies, each laid out like the start of a row, so that one pointer serves for
// either. A row holds its copy's number, counted from 1, or 0. Free copies form a list.
// Invariant: a step without a copy has a next step, whose plain obs is its next_obs.
// Complexity: O(obs bytes) a step.
#pragma once

#include <cstring>

#include "replay/columns.hpp"
#include "replay/step_table.hpp"

namespace ecore::replay {

class Successors {
 public:
  Successors(const Columns& columns, StepTable& table, ScratchFolder* folder)
      : table_(table),
        bytes_(columns.plain_obs_bytes()),
        stride_(round_up(bytes_, sizeof(uint32_t))),
        number_at_(columns.header() + sizeof(Step)),
        copies_(checked_product(table.capacity(), stride_), Addresses::as_needed, folder) {}

  size_t nbytes() const { return copies_.nbytes(); }

  size_t num_copies() const { return used_; }
  bool has_copy(Slot slot) const { return bytes_ > 0 && number(table_.row(slot)) != 0; }

  // The plain next_obs of a row of the table. It is valid until the next reserve() or change.
  const uint8_t* of(const uint8_t* row) const {
    if (bytes_ == 0) return row;
    if (const uint32_t copy = number(row)) return &copies_[(copy - 1) * stride_];
    return table_.row(table_.step(row).next);
  }

  // The same for many rows.
  void of_each(const uint8_t* const* rows, size_t count, const uint8_t** __restrict found) const {
    for (size_t i = 0; i < count; ++i) found[i] = of(rows[i]);
  }

  // After this, making that many more copies cannot fail.
  void reserve(size_t copies) {
    if (used_ + copies > made_) copies_.reserve((used_ + copies) * stride_);
  }

  // The step's own copy, to read or change. If it has none, one is made.
  uint8_t* own(Slot slot) {
    uint8_t* row = table_.row(slot);
    if (bytes_ == 0) return row;
    if (number(row) != 0) return copy_of(row);
    uint8_t* copy = take(row);
    if (table_[slot].next != kNoSlot) std::memcpy(copy, table_.row(table_[slot].next), bytes_);
    return copy;
  }

  // Gives a new step, which is linked already, a copy to fill. If its obs `repeats` the next_obs of
  // the step before, that one needs its copy no more, and hands it on.
  uint8_t* copy_for_new(Slot slot, bool repeats) {
    uint8_t* row = table_.row(slot);
    if (bytes_ == 0) return row;
    const Slot before = table_[slot].previous;
    if (!repeats || before == kNoSlot) return take(row);
    number(row) = std::exchange(number(table_.row(before)), 0);
    return copy_of(row);
  }

  // The copies by their numbers, for a loop that hands them on from row to row. It is valid until
  // the next reserve().
  struct Copies {
    uint8_t* first;
    size_t stride;

    uint8_t* operator[](uint32_t number) const { return first + (number - 1) * stride; }
  };
  Copies copies() { return {copies_.data(), stride_}; }
  // The number of a row's copy follows its header.
  static uint32_t& number(Step& step) { return *reinterpret_cast<uint32_t*>(&step + 1); }

  // The step is about to lose its links, so the one before it can no longer read its obs.
  void before_unlinking(Slot slot) {
    if (table_[slot].previous != kNoSlot) own(table_[slot].previous);
  }

  // Gives up the step's copy, if it has one.
  void release(uint8_t* row) {
    if (bytes_ == 0 || number(row) == 0) return;
    std::memcpy(copy_of(row), &first_free_, sizeof first_free_);
    first_free_ = std::exchange(number(row), 0);
    --used_;
  }

  void clear() {
    copies_.clear();
    used_ = made_ = first_free_ = 0;
  }

 private:
  uint8_t* copy_of(uint8_t* row) { return copies()[number(row)]; }
  uint32_t& number(uint8_t* row) const { return *reinterpret_cast<uint32_t*>(row + number_at_); }
  uint32_t number(const uint8_t* row) const {
    return *reinterpret_cast<const uint32_t*>(row + number_at_);
  }

  // Gives the row a copy, whose bytes mean nothing yet.
  uint8_t* take(uint8_t* row) {
    if (first_free_ == 0) {
      copies_.grow((made_ + size_t{1}) * stride_);
      first_free_ = ++made_;  // Its bytes are zeros, which end the list.
    }
    uint8_t* copy = &copies_[(first_free_ - 1) * stride_];
    number(row) = first_free_;
    std::memcpy(&first_free_, copy, sizeof first_free_);
    ++used_;
    return copy;
  }

  StepTable& table_;
  size_t bytes_, stride_, number_at_;
  PagedArray<uint8_t> copies_;
  uint32_t used_ = 0, made_ = 0, first_free_ = 0;
};

}  // namespace ecore::replay
