// Batches of entries by handle: finding, listing, drawing, reading, moving and removing them.
//
// The tables' entries are numbered table by table, in slot order. Files list them in that order.
// Invariant: a function that throws for a stale handle has changed nothing.
// Complexity: O(dim) an entry at most, plus O(tables) a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "episodic/keyed_tables.hpp"

namespace ecore::episodic {

inline constexpr size_t kEntriesPerPoll = 4096;

inline Entry live_entry(const KeyedTables& tables, int64_t handle) {
  const Entry entry = tables.locate(handle);
  if (entry.slot != kNoSlot) return entry;
  throw std::out_of_range("handles must name live entries, got " + std::to_string(handle) +
                          ", which is stale or was never given out");
}

enum class EntryField { table, slot, generation, id };

// Writes one field of each entry. Where the tables keep no ids, every id is 0.
inline void copy_field(const KeyedTables& tables, EntryField field, const int64_t* handles,
                       size_t count, int64_t* out) {
  const auto copy = [&](auto read) {
    for (size_t i = 0; i < count; ++i) out[i] = read(live_entry(tables, handles[i]));
  };
  switch (field) {
    case EntryField::table:
      return copy([](Entry entry) { return static_cast<int64_t>(entry.table); });
    case EntryField::slot:
      return copy([](Entry entry) { return entry.slot; });
    case EntryField::generation:
      return copy([&](Entry entry) { return tables[entry.table].generation(entry.slot); });
    case EntryField::id:
      return copy(
          [&](Entry entry) { return tables.has_ids() ? tables[entry.table].id(entry.slot) : 0; });
  }
}

inline void copy_keys(const KeyedTables& tables, const int64_t* handles, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) {
    std::copy_n(tables.key(live_entry(tables, handles[i])), tables.dim(), out + i * tables.dim());
  }
}

// Writes each row's match, or kNoHandle. This is not a use.
inline void find_matches(KeyedTables& tables, const Rows& rows, int64_t* handles) {
  tables.for_each_read_chunk(rows, 0, [&](size_t start, const Rows& chunk) {
    const Found found = tables.find(chunk, Seek::match, 1);
    for (size_t row = 0; row < chunk.count; ++row) {
      const Entry match{chunk.table_of(row), found.match(row)};
      handles[start + row] = match.slot == kNoSlot ? kNoHandle : tables.handle(match);
    }
  });
}

// Writes the table's holes in the order of their reuse, and the generation that each last had.
inline void list_holes(const KeyedTable& table, int32_t* holes, int64_t* generations) {
  for (Slot hole = table.first_hole(); hole != kNoSlot; hole = table.next_hole(hole)) {
    *holes++ = hole;
    *generations++ = table.generation(hole);
  }
}

inline void list_oldest_first(const KeyedTable& table, int64_t* handles) {
  for (Slot slot = table.oldest(); slot != kNoSlot; slot = table.newer(slot)) {
    *handles++ = table.handle(slot);
  }
}

// Calls visit(i, Entry) for each live handle, in order, and returns how many there were.
template <class Visit>
size_t for_each_live(const KeyedTables& tables, const int64_t* handles, size_t count, Visit visit) {
  size_t live = 0;
  for (size_t i = 0; i < count; ++i) {
    const Entry entry = tables.locate(handles[i]);
    if (entry.slot == kNoSlot) continue;
    visit(i, entry);
    ++live;
  }
  return live;
}

inline size_t touch_all(KeyedTables& tables, const int64_t* handles, size_t count) {
  return for_each_live(tables, handles, count,
                       [&](size_t, Entry entry) { tables[entry.table].touch(entry.slot); });
}

inline size_t move_keys(KeyedTables& tables, const int64_t* handles, size_t count,
                        const float* keys) {
  KeyedTables::Bulk bulk(tables);
  if (count >= KeyStore::kMinBulk) {
    std::vector<int64_t> owners;
    for_each_live(tables, handles, count,
                  [&](size_t, Entry entry) { owners.push_back(entry.table); });
    bulk.expect(owners.data(), 0, owners.size());
  }
  const size_t live = for_each_live(tables, handles, count, [&](size_t i, Entry entry) {
    tables[entry.table].reserve(0, 1, tables.has_ids());
    tables.move_key(entry, keys + i * tables.dim());
    if ((i + 1) % kEntriesPerPoll != 0) return;
    tables.flush();
    tables.poll();
  });
  bulk.finish();
  tables.flush();
  return live;
}

// Removes each live handle's entry in turn, and returns how many there were. For each:
//   reserve(Entry) reserves what the caller needs, and may throw;
//   release(Entry) empties the caller's columns, and must not.
template <class Reserve, class Release>
size_t remove_all(KeyedTables& tables, const int64_t* handles, size_t count, Reserve reserve,
                  Release release) {
  size_t removed = 0;
  for_each_live(tables, handles, count, [&](size_t, Entry entry) {
    reserve(entry);
    tables.remove(entry);
    release(entry);
    if (++removed % kEntriesPerPoll != 0) return;
    tables.flush();
    tables.poll();
  });
  tables.flush();
  return removed;
}

// Inserts the next saved rows, with their generations. They fill each table in turn to its size.
inline void restore_rows(KeyedTables& tables, const int64_t* sizes, const Rows& rows,
                         const int64_t* generations) {
  for (size_t t = 0, start = 0; t < tables.num_tables() && start < rows.count; ++t) {
    const Rows own = rows.slice(start, sizes[t] - tables[t].size(), tables.dim());
    if (own.count > 0) tables.restore(t, own, generations + start);
    start += own.count;
  }
}

// Writes each table's entries in turn, the least recently used first, as their ranks in the table.
inline void list_lru_order(const KeyedTables& tables, int32_t* ranks) {
  for (size_t t = 0; t < tables.num_tables(); ++t) {
    const KeyedTable& table = tables[t];
    for (Slot slot = table.oldest(); slot != kNoSlot; slot = table.newer(slot))
      *ranks++ = static_cast<int32_t>(table.rank_of(slot));
  }
}

inline void restore_lru_order(KeyedTables& tables, const int32_t* ranks) {
  std::vector<bool> seen;
  for (size_t t = 0; t < tables.num_tables(); ++t) {
    KeyedTable& table = tables[t];
    seen.assign(table.size(), false);
    for (size_t i = 0; i < table.size(); ++i) {
      const auto rank = static_cast<size_t>(*ranks++);
      if (rank >= seen.size() || seen[rank])
        throw std::invalid_argument("an LRU order must list each slot once");
      seen[rank] = true;
      table.touch(table.ranked(rank));
    }
  }
}

// Finds entries by their numbers, which must be below tables.size().
class Numbering {
 public:
  explicit Numbering(const KeyedTables& tables) : tables_(tables), starts_{0} {
    for (size_t t = 0; t < tables.num_tables(); ++t) {
      starts_.push_back(starts_.back() + tables[t].size());
    }
  }

  // The entry's table, and its rank there.
  std::pair<const KeyedTable&, size_t> place(size_t number) const {
    const size_t after = std::upper_bound(starts_.begin(), starts_.end(), number) - starts_.begin();
    return {tables_[after - 1], number - starts_[after - 1]};
  }

 private:
  const KeyedTables& tables_;
  std::vector<size_t> starts_;
};

inline void list_numbered(const KeyedTables& tables, size_t first, size_t count, int64_t* handles) {
  const Numbering numbering(tables);
  for (size_t i = 0; i < count;) {
    const auto [table, start] = numbering.place(first + i);
    for (size_t rank = start; rank < table.size() && i < count; ++rank)
      handles[i++] = table.handle(table.ranked(rank));
  }
}

// Turns a uniformly random rank into a uniformly random entry. Unless most slots are holes, drawing
// slots until one is live is cheaper than ranking them.
inline int64_t drawn_handle(const KeyedTable& table, size_t rank, Random& random) {
  if (table.size() == table.extent() || 16 * table.size() < table.extent()) {
    return table.handle(table.ranked(rank));
  }
  for (;;) {
    const size_t slot = random.below(table.extent());
    if (table.live(slot)) return table.handle(static_cast<Slot>(slot));
  }
}

// Draws with replacement, every entry being equally likely. There must be one.
inline void draw_uniform(const KeyedTables& tables, Random& random, size_t count,
                         int64_t* handles) {
  const Numbering numbering(tables);
  for (size_t i = 0; i < count; ++i) {
    const auto [table, rank] = numbering.place(random.below(tables.size()));
    handles[i] = drawn_handle(table, rank, random);
  }
}

// The same, but the tables that hold any entry take turns, from a random one on.
inline void draw_balanced(const KeyedTables& tables, Random& random, size_t count,
                          int64_t* handles) {
  std::vector<const KeyedTable*> filled;
  for (size_t t = 0; t < tables.num_tables(); ++t) {
    if (tables[t].size() > 0) filled.push_back(&tables[t]);
  }
  const size_t first = random.below(filled.size());
  for (size_t i = 0; i < count; ++i) {
    const KeyedTable& table = *filled[(first + i) % filled.size()];
    handles[i] = drawn_handle(table, random.below(table.size()), random);
  }
}

}  // namespace ecore::episodic
