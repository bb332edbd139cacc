// Bytes of any length that a step carries, such as a simulator's state.
//
// Layout: one string for each slot. A step that is replaced in place keeps its snapshot.
#pragma once

#include <string>
#include <vector>

#include "replay/policies/policy.hpp"

namespace ecore::replay {

class Snapshots : public Policy {
 public:
  size_t size() const { return strings_.size(); }
  const std::string& operator[](Slot slot) const { return strings_[slot]; }
  size_t nbytes() const { return bytes_ + strings_.size() * sizeof(std::string); }
  void resize(size_t slots) { strings_.resize(slots); }
  void clear() { *this = {}; }

  void reserve(const Room& room) {
    if (room.steps > strings_.capacity()) strings_.reserve(room.steps + room.steps / 2);
  }

  void set(Slot slot, std::string bytes) {
    bytes_ += bytes.size() - strings_[slot].size();
    strings_[slot].swap(bytes);
  }

 private:
  std::vector<std::string> strings_;
  size_t bytes_ = 0;
};

}  // namespace ecore::replay
