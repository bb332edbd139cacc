// Bytes of any length that a step carries, such as a simulator's state.
//
// A step that is replaced in place keeps its snapshot.
#pragma once

#include <string>

#include "base/blob_store.hpp"
#include "replay/policies/policy.hpp"

namespace ecore::replay {

class Snapshots : public Policy, public BlobsBySlot {
 public:
  using BlobsBySlot::BlobsBySlot;
  using BlobsBySlot::clear;
  using BlobsBySlot::nbytes;

  void reserve(const Room& room) { reserve_slots(room.steps); }
  size_t bytes_of(Slot slot) const { return (*this)[slot].size(); }
  void append_to(std::string& joined, Slot slot) const { joined.append((*this)[slot]); }
};

}  // namespace ecore::replay
