// Starts a batch's reads from disk together, before reading.hpp copies it out.
//
// What a batch needs shows in rounds: its rows' headers lead to further rows, and rows name their
// frames and blobs. Each round asks for all its pages at once, so the batch waits a few times in
// all. It only ever affects speed. Complexity: O(m log m) for the m values and frames of the batch.
#pragma once

#include <vector>

#include "base/cold_pages.hpp"
#include "replay/reading.hpp"

namespace ecore::replay {

// The arrays that a batch takes from its steps, and where each is stored.
class WantedValues {
 public:
  WantedValues(const Buffer& buffer, const Outputs& out)
      : buffer_(buffer), outputs_(out.arrays + kColumnsOutput) {}

  // These call visit(address, bytes) for a window from the row `start` to the row `end`.
  template <class Visit>
  void in_rows(const uint8_t* start, const uint8_t* end, Visit&& visit) const {
    const Columns& columns = buffer_.columns;
    for (size_t c = 0; c < columns.size(); ++c) {
      if (!is_wanted(c)) continue;
      const uint8_t* row = columns.is_next_obs(c) ? end : start;
      if (columns.in_successor(c)) row = buffer_.successors.of(row);
      visit(row + columns[c].offset, columns[c].stored_bytes);
    }
  }

  template <class Visit>
  void in_stores(const uint8_t* start, const uint8_t* end, Visit&& visit) const {
    const Columns& columns = buffer_.columns;
    for (size_t c = 0; c < columns.size(); ++c) {
      if (!is_wanted(c) || columns[c].is_plain()) continue;
      const uint8_t* row = columns.is_next_obs(c) ? end : start;
      if (columns[c].frames) {
        columns[c].frames->for_each_part(columns[c].ids(row), visit);
      } else if (const std::string_view blob = columns[c].blob(row); !blob.empty()) {
        visit(reinterpret_cast<const uint8_t*>(blob.data()), blob.size());
      }
    }
  }

  // Tests a step's header, its longest array and the last part of its frames, which is the newest.
  bool seem_cached(Slot slot) const {
    if (!is_cached(&buffer_.table[slot])) return false;
    const uint8_t *row = buffer_.table.row(slot), *middle = nullptr;
    size_t longest = page_bytes() / 2;  // Less than this mostly shares a page with the header.
    in_rows(row, row, [&](const uint8_t* part, size_t bytes) {
      if (bytes > longest) longest = bytes, middle = part + bytes / 2;
    });
    if (middle && !is_cached(middle)) return false;
    middle = nullptr;
    in_stores(row, row, [&](const uint8_t* part, size_t bytes) { middle = part + bytes / 2; });
    return !middle || is_cached(middle);
  }

 private:
  // The field all_obs takes both obs and next_obs.
  bool is_wanted(size_t c) const {
    const size_t leaves = buffer_.options.obs.size();
    return outputs_[c] || (c < 2 * leaves && outputs_[buffer_.columns.size() + c % leaves]);
  }

  const Buffer& buffer_;
  uint8_t* const* outputs_;  // Null for each column that is skipped.
};

// Follows the links of many steps side by side, and asks for each row before it is needed.
class LinkWalk {
 public:
  LinkWalk(const Buffer& buffer, SequenceShape shape, PageRequests& requests)
      : table_(buffer.table),
        hop_(buffer.waiting ? 1 : buffer.options.num_envs),
        can_guess_(!buffer.eviction),
        shape_(shape),
        requests_(requests) {}

  // Asks for a step's row, and for those where a ring most likely keeps the steps around it.
  void guess(int64_t slot, size_t before, size_t after) {
    const int64_t first = can_guess_ ? -static_cast<int64_t>(std::min(before, kMaxGuesses)) : 0;
    const int64_t last = can_guess_ ? std::min(after, kMaxGuesses) : 0;
    for (int64_t k = first; k <= last; ++k) {
      if (const size_t near = slot + k * hop_; near < table_.size()) ask(near);
    }
  }

  // Calls reach(i, slot) for up to `links` steps after starts[i], or if `direction` is -1 before.
  template <class Reach>
  void follow(const int64_t* starts, size_t count, size_t links, int direction, Reach&& reach) {
    std::vector<std::pair<size_t, Slot>> walkers;
    for (size_t i = 0; i < count; ++i) walkers.emplace_back(i, starts[i]);
    for (size_t k = 1; k <= links && !walkers.empty(); ++k) {
      size_t active = 0;
      for (const auto& walker : walkers) {
        const size_t i = walker.first;
        const Step& step = table_[walker.second];
        const Slot slot = direction > 0 ? shape_.after(step) : shape_.before(step);
        if (slot == kNoSlot) continue;
        const int64_t guessed = starts[i] + direction * static_cast<int64_t>(k) * hop_;
        if (!can_guess_ || k > kMaxGuesses || slot != guessed) ask(slot);
        reach(i, slot);
        walkers[active++] = {i, slot};
      }
      walkers.resize(active);
      requests_.send();
    }
  }

 private:
  static constexpr size_t kMaxGuesses = 256;  // Beyond an episode's end they would be wasted.

  void ask(Slot slot) {
    if (table_.stride() <= page_bytes()) return requests_.add(table_.row(slot), table_.stride());
    requests_.add(&table_[slot], sizeof(Step) + sizeof(uint32_t));
  }

  const StepTable& table_;
  int64_t hop_;
  bool can_guess_;
  SequenceShape shape_;
  PageRequests& requests_;
};

// Whether reading these slots is likely to wait for the disk, so that start_reads() will pay.
inline bool seems_cold(Buffer& buffer, const int64_t* slots, size_t count, const Outputs& out) {
  if (!buffer.folder) return false;
  const WantedValues wanted(buffer, out);
  return buffer.values_watch.seems_cold(count,
                                        [&](size_t i) { return wanted.seem_cached(slots[i]); });
}

// Takes the arguments of read().
inline void start_reads(const Buffer& buffer, const ReadOptions& reading, const int64_t* slots,
                        size_t begin, size_t end, const Outputs& out) {
  const size_t count = end - begin;
  const SequenceShape shape = reading.sequence;
  const size_t after = (shape.length > 0 ? shape.length : reading.n_step) - 1;
  slots += begin;
  PageRequests requests;
  LinkWalk walk(buffer, shape, requests);
  for (size_t i = 0; i < count; ++i) walk.guess(slots[i], shape.burn_in, after);
  requests.send();

  // The first and last row of each window. Each step of a sequence counts as a window.
  std::vector<std::pair<const uint8_t*, const uint8_t*>> windows;
  for (size_t i = 0; i < count; ++i) {
    windows.emplace_back(buffer.table.row(slots[i]), buffer.table.row(slots[i]));
  }
  const auto reach = [&](size_t i, Slot slot) {
    const uint8_t* row = buffer.table.row(slot);
    if (shape.length == 0) {
      windows[i].second = row;
    } else {
      windows.emplace_back(row, row);
    }
  };
  walk.follow(slots, count, after, 1, reach);
  walk.follow(slots, count, shape.burn_in, -1, reach);

  const WantedValues wanted(buffer, out);
  const auto add = [&](const uint8_t* part, size_t bytes) { requests.add(part, bytes); };
  for (const auto& [first, last] : windows) wanted.in_rows(first, last, add);
  requests.send();
  for (const auto& [first, last] : windows) wanted.in_stores(first, last, add);
  requests.send();
}

// For a call that is about to look these handles up, each in its row's header.
inline void start_lookups(Buffer& buffer, const int64_t* handles, size_t count) {
  if (!buffer.folder) return;
  const StepTable& table = buffer.table;
  const auto is_at_hand = [&](size_t i) {
    const size_t slot = table.slot_of(handles[i]);
    return slot >= table.size() || is_cached(&table[slot]);
  };
  if (!buffer.headers_watch.seems_cold(count, is_at_hand)) return;
  PageRequests requests;
  for (size_t i = 0; i < count; ++i) {
    if (size_t slot = table.slot_of(handles[i]); slot < table.size()) {
      requests.add(&table[slot], sizeof(Step));
    }
  }
  requests.send();
}

}  // namespace ecore::replay
