// What goes into the episodic engine and what comes out: a batch of rows, and what each found.
//
// Layout: Rows borrows the caller's arrays. Found keeps neighbours only for the rows that were
// searched, in the order of their searches, so that a backend writes straight into it.
// Invariant: a row's neighbours are live slots of its table, nearest first.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "episodic/lru_list.hpp"
#include "knn/filter.hpp"

namespace ecore::episodic {

struct Entry {
  size_t table;
  Slot slot;
};

// How many of a handle's bits name its slot, and how many its table.
struct HandleBits {
  int slot, table;

  // What the bits name need not exist.
  Entry decode(int64_t handle) const {
    const auto bits = static_cast<uint64_t>(handle);
    return {bits >> slot & ((uint64_t{1} << table) - 1),
            static_cast<Slot>(bits & ((uint64_t{1} << slot) - 1))};
  }
};

struct Rows {
  const float* keys = nullptr;  // Null only if rows are just matched, and by id.
  size_t count = 0;
  const int64_t* ids = nullptr;     // One per row, or null.
  const int64_t* tables = nullptr;  // One per row, or null if every row goes to `table`.
  size_t table = 0;
  const knn::Filter* filters = nullptr;  // One per table, or null. They restrict the neighbours.

  size_t table_of(size_t row) const { return tables ? static_cast<size_t>(tables[row]) : table; }

  // At most `length` rows, from `start` on.
  Rows slice(size_t start, size_t length, size_t dim) const {
    return {keys ? keys + start * dim : nullptr,
            std::min(length, count - start),
            ids ? ids + start : nullptr,
            tables ? tables + start : nullptr,
            table,
            filters};
  }
};

class Found {
 public:
  // kNoSlot where nothing matched.
  Slot match(size_t row) const { return rows_[row].match; }
  size_t count(size_t row) const { return rows_[row].count; }
  const int64_t* slots(size_t row) const { return slots_.data() + rows_[row].start; }
  const double* distances(size_t row) const { return distances_.data() + rows_[row].start; }

 private:
  friend class KeyedTables;

  struct Row {
    Slot match = kNoSlot;
    size_t start = 0;
    size_t count = 0;
  };

  void resize(size_t neighbors) {
    slots_.resize(neighbors);
    distances_.resize(neighbors);
  }

  std::vector<Row> rows_;
  std::vector<int64_t> slots_;
  std::vector<double> distances_;
};

}  // namespace ecore::episodic
