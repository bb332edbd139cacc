// Turns slots into handles and back, without reading the rows where that can be done.
//
// A plain ring overwrites its slots in order. So those from its cursor on share one generation, and
// those before it have the next. It is valid only until a step is inserted.
// Complexity: O(1) a handle.
#pragma once

#include <string>

#include "replay/buffer.hpp"

namespace ecore::replay {

class Handles {
 public:
  explicit Handles(const Buffer& buffer)
      : table_(buffer.table),
        in_ring_order_(buffer.in_ring_order),
        cursor_(buffer.cursor),
        oldest_(in_ring_order_ && buffer.size() > 0 ? table_[buffer.size() - 1].generation : 0) {}

  bool reads_rows() const { return !in_ring_order_; }

  int64_t at(Slot slot) const {
    return in_ring_order_ ? table_.handle(slot, oldest_ + (slot < cursor_)) : table_.handle(slot);
  }

  // kNoSlot for a stale handle, or any other number.
  Slot find(int64_t handle) const {
    const size_t slot = table_.slot_of(handle);
    return slot < table_.size() && at(slot) == handle ? slot : kNoSlot;
  }

  Slot find_live(int64_t handle) const {
    const Slot slot = find(handle);
    if (slot == kNoSlot) refuse_stale(handle);
    return slot;
  }

 private:
  [[noreturn]] __attribute__((noinline)) static void refuse_stale(int64_t handle) {
    throw std::out_of_range("handles must name stored steps, got " + std::to_string(handle) +
                            ", which was evicted or never stored");
  }

  const StepTable& table_;
  bool in_ring_order_;
  Slot cursor_;
  uint32_t oldest_;  // The generation of the slots from the cursor on.
};

}  // namespace ecore::replay
