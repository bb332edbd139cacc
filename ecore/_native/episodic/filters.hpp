// What `radius=` and `among=` mean for each of a memory's tables.
//
// Layout: one filter per table, and a mask by slot for each table that some handle names.
// Invariant: either every filter has a mask, or none has.
// Complexity: O(tables + handles), and one byte to clear for each slot of a table that is named.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "episodic/keyed_tables.hpp"
#include "knn/filter.hpp"

namespace ecore::episodic {

struct Restriction {
  double radius = knn::Filter::kNoCeiling;  // A plain distance, inclusive.
  bool has_among = false;
  const int64_t* among = nullptr;  // Handles, which may repeat or be stale.
  size_t count = 0;
  bool per_row = false;  // Each row has `count` handles of its own, one list after another.
};

using Ranked = std::vector<std::pair<double, Slot>>;

// Sorts, drops repeats, and keeps the first k.
inline void keep_nearest(Ranked& ranked, size_t k) {
  std::sort(ranked.begin(), ranked.end());
  const size_t distinct = std::unique(ranked.begin(), ranked.end()) - ranked.begin();
  ranked.resize(std::min(k, distinct));
}

// The k nearest to `key` of one table's entries among some handles, as (squared distance, slot).
// It compares the key with each, which costs less than a mask for one query would.
inline void rank_listed(const KeyedTables& tables, size_t table, const float* key,
                        const int64_t* handles, size_t count, double ceiling, size_t k,
                        Ranked& ranked) {
  const auto distance = knn::distance_kernel();
  ranked.clear();
  for (size_t i = 0; i < count; ++i) {
    const Entry entry = tables.locate(handles[i]);
    if (entry.slot == kNoSlot || entry.table != table) continue;
    const std::pair candidate{distance(key, tables.key(entry), tables.dim()), entry.slot};
    if (candidate.first > ceiling) continue;
    ranked.push_back(candidate);
    if (ranked.size() < 2 * k + 64) continue;
    keep_nearest(ranked, k);
    if (ranked.size() == k) ceiling = ranked.back().first;
  }
  keep_nearest(ranked, k);
}

class Filters {
 public:
  Filters(const KeyedTables& tables, const Restriction& wanted) {
    if (!wanted.has_among && wanted.radius == knn::Filter::kNoCeiling) return;
    knn::Filter filter;
    filter.ceiling = knn::Filter::ceiling_for(wanted.radius);
    if (wanted.has_among) filter.mask = &kNothing;
    filters_.assign(tables.num_tables(), filter);
    if (!wanted.has_among) return;
    masks_.resize(tables.num_tables());
    for (size_t i = 0; i < wanted.count;) i = mark_run(tables, wanted, i);
  }

  // For Rows::filters.
  const knn::Filter* by_table() const { return filters_.empty() ? nullptr : filters_.data(); }

 private:
  static constexpr uint8_t kNothing = 0;

  // Marks the handles from `i` on for as long as they name one table, and returns where it stopped.
  // There may be as many as there are entries, so this loop keeps all that it needs in locals.
  size_t mark_run(const KeyedTables& tables, const Restriction& wanted, size_t i) {
    const int64_t* const among = wanted.among;
    const HandleBits bits = tables.handle_bits();
    const size_t table = bits.decode(among[i]).table, end = wanted.count;
    if (table >= tables.num_tables() || tables[table].size() == 0) return i + 1;
    const size_t extent = tables[table].extent();
    masks_[table].resize(extent);
    uint8_t* const mask = masks_[table].data();
    const int64_t* const issued = tables[table].handles();
    size_t count = 0;
    for (; i < end; ++i) {
      const int64_t handle = among[i];
      const Entry entry = bits.decode(handle);
      if (entry.table != table) break;
      const auto slot = static_cast<size_t>(entry.slot);
      if (handle < 0 || slot >= extent || issued[slot] != handle) continue;
      count += mask[slot] ^ 1;
      mask[slot] = 1;
    }
    knn::Filter& filter = filters_[table];
    filter = {mask, extent, filter.count + count, filter.ceiling};
    return i;
  }

  std::vector<knn::Filter> filters_;
  std::vector<std::vector<uint8_t>> masks_;
};

}  // namespace ecore::episodic
