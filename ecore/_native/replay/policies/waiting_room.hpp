// Packed rows that wait for their episode to end.
//
// Layout: one list of rows for each stream, oldest first. A waiting row has no links, and its
// serial is a ticket that tells which call brought it.
// Invariant: a list that is not empty starts with a row marked kFirst.
// Complexity: amortised O(1) a row.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "replay/options.hpp"
#include "replay/policies/policy.hpp"

namespace ecore::replay {

class WaitingRoom : public Policy {
 public:
  WaitingRoom(const Settings& settings, const Columns& columns, const Options& options)
      : columns_(columns),
        lists_(options.streams()),
        capacity_(options.capacity),
        max_steps_(settings.number("max_steps")) {}

  size_t size() const { return total_; }
  size_t size(size_t stream) const { return lists_[stream].bytes.size() / columns_.packed_bytes(); }
  uint8_t* row(size_t stream, size_t i) {
    return &lists_[stream].bytes[i * columns_.packed_bytes()];
  }
  Step& step(size_t stream, size_t i) { return columns_.step(row(stream, i)); }
  // Where the stream's newest episode starts.
  size_t newest_episode(size_t stream) const { return lists_[stream].newest_episode; }

  size_t nbytes() const {
    size_t bytes = 0;
    for (const List& list : lists_) bytes += list.bytes.capacity();
    return bytes;
  }

  // After this, one push() cannot fail.
  void reserve_push(size_t stream) {
    if (total_ >= max_steps_ && size(stream) - newest_episode(stream) >= capacity_) {
      throw std::length_error(
          std::to_string(total_) +
          " steps wait for an episode that is already longer than the buffer, and more would not "
          "fit in memory: end it with end_episodes(), or give the environment a time limit");
    }
    std::vector<uint8_t>& bytes = lists_[stream].bytes;
    if (bytes.size() + columns_.packed_bytes() > bytes.capacity()) {
      bytes.reserve(2 * bytes.size() + columns_.packed_bytes());
    }
  }

  void push(size_t stream, const uint8_t* row) {
    List& list = lists_[stream];
    if (columns_.step(row).is(kFirst)) list.newest_episode = size(stream);
    list.bytes.insert(list.bytes.end(), row, row + columns_.packed_bytes());
    ++total_;
  }

  // Keeps the rows in [begin, end). The caller has dealt with the others' frames. It cannot fail.
  void keep(size_t stream, size_t begin, size_t end) {
    List& list = lists_[stream];
    total_ -= size(stream) - (end - begin);
    list.bytes.resize(end * columns_.packed_bytes());
    list.bytes.erase(list.bytes.begin(), list.bytes.begin() + begin * columns_.packed_bytes());
    size_t start = end - begin;
    while (start > 0 && !step(stream, --start).is(kFirst)) continue;
    list.newest_episode = start;
    if (list.bytes.capacity() <= std::max(kMaxIdleBytes, 4 * list.bytes.size())) return;
    try {
      list.bytes = std::vector<uint8_t>(list.bytes);
    } catch (const std::bad_alloc&) {
      // The list keeps its spare room until the next episode ends.
    }
  }

  void clear() {
    for (List& list : lists_) list = {};
    total_ = 0;
  }

  int64_t next_ticket = 0;

 private:
  static constexpr size_t kMaxIdleBytes = 64 << 10;

  struct List {
    std::vector<uint8_t> bytes;
    size_t newest_episode = 0;
  };

  const Columns& columns_;
  std::vector<List> lists_;
  size_t capacity_, max_steps_;
  size_t total_ = 0;
};

}  // namespace ecore::replay
