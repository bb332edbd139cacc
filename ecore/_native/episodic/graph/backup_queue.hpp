// The states that wait for a backup, each at most once, by priority.
//
// Layout: a tournament with eight children to a node, leaves first. A leaf is one state's ticket:
// the top half of its float64 priority (21 significant bits) over the complement of its slot, or
// 0 when the state is not queued. So one integer comparison ranks by priority, then by lower slot,
// the root names the winner without a descent, and the order owes nothing to the queue's history.
//
// Invariant: a node holds a ticket, perhaps an outdated one, of a state below it, and is at least
// as large as each child. `set` therefore only ever raises nodes, and mostly none; `pop`
// repairs the outdated tickets that reach the root.
//
// Complexity: `set` is O(log n); `pop` is O(log n), amortised over the calls to `set`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace ecore::episodic {

class BackupQueue {
 public:
  size_t size() const { return size_; }
  size_t nbytes() const { return tickets_.capacity() * sizeof(Ticket); }

  // Makes room for slots below `states`.
  void grow(size_t states) {
    if (states <= leaves_) return;
    BackupQueue larger;
    larger.allocate(std::max(states, 2 * leaves_));
    for (size_t slot = 0; slot < leaves_; ++slot) larger.put(slot, tickets_[slot]);
    *this = std::move(larger);
  }

  // Queues the state at `priority` if that exceeds `floor` (>= 0), and otherwise takes it out.
  void set(uint32_t slot, double priority, double floor) {
    Ticket bits;
    std::memcpy(&bits, &priority, sizeof bits);
    const Ticket ticket = (bits >> 32 << 32) | uint32_t(~slot);
    put(slot, ticket & -Ticket(priority > floor));
  }

  void remove(uint32_t slot) { put(slot, 0); }

  // Probably the state that `pop` would give. The queue must not be empty.
  uint32_t likely_next() const { return ~uint32_t(tickets_.back()); }

  // Takes out the state of highest priority. The queue must not be empty.
  uint32_t pop() {
    for (;;) {
      const Ticket top = tickets_.back();
      const uint32_t slot = ~uint32_t(top);
      const bool current = tickets_[slot] == top;
      if (current) tickets_[slot] = 0;
      repair(slot);
      if (current) {
        --size_;
        return slot;
      }
    }
  }

 private:
  using Ticket = uint64_t;
  static constexpr size_t kFanout = 8;

  void allocate(size_t leaves) {
    size_t total = 0;
    do {
      const size_t groups = (leaves + kFanout - 1) / kFanout;
      total += groups * kFanout;
      level_starts_.push_back(total);
      leaves = groups;
    } while (leaves > 1);
    tickets_.assign(total + 1, 0);
    leaves_ = level_starts_.front();
  }

  void put(size_t slot, Ticket ticket) {
    Ticket* const tickets = tickets_.data();
    size_ += uint32_t(ticket != 0) - uint32_t(tickets[slot] != 0);
    tickets[slot] = ticket;
    if (ticket <= tickets[leaves_ + slot / kFanout]) return;
    for (const size_t start : level_starts_) {
      slot /= kFanout;
      tickets[start + slot] = std::max(tickets[start + slot], ticket);
    }
  }

  // Recomputes the nodes above `slot` from their children.
  void repair(size_t slot) {
    Ticket* const tickets = tickets_.data();
    size_t below = 0;
    for (const size_t start : level_starts_) {
      slot /= kFanout;
      const Ticket* const child = tickets + below + slot * kFanout;
      const Ticket left = std::max(std::max(child[0], child[1]), std::max(child[2], child[3]));
      const Ticket right = std::max(std::max(child[4], child[5]), std::max(child[6], child[7]));
      tickets[start + slot] = std::max(left, right);
      below = start;
    }
  }

  std::vector<Ticket> tickets_;
  std::vector<uint32_t> level_starts_;  // Of the levels above the leaves; the last is the root.
  size_t leaves_ = 0;
  uint32_t size_ = 0;
};

}  // namespace ecore::episodic
