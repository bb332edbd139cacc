// What a value memory keeps beside each key of one table.
//
// Layout: one array of fixed-width rows per column, by slot. An unused column has width 0.
//   value     float64   the return, or the external value
//   internal  float64   the internal value of count-based exploration
//   count     int64     how many writes the entry has had
//   flags     a byte per action, 1 where that action was ever the best
// The user's columns follow: the payload, and each array of the extras. Where their values have any
// length, a row is the id of a blob in the memory's store.
// Invariant: every column has a row for each live slot of its table.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/blob_store.hpp"
#include "base/paged_array.hpp"

namespace ecore::episodic {

enum : size_t { kValueColumn, kInternalColumn, kCountColumn, kFlagsColumn, kFirstUserColumn };

class ValueColumns {
 public:
  ValueColumns(size_t capacity, const std::vector<size_t>& widths) {
    columns_.reserve(widths.size());
    for (const size_t width : widths) {
      columns_.push_back({width, PagedArray<uint8_t>(capacity * width)});
    }
  }

  size_t width(size_t column) const { return columns_[column].width; }

  uint8_t* row(size_t column, int64_t slot) {
    return columns_[column].bytes.data() + slot * width(column);
  }

  double& value(int64_t slot) { return cell<double>(kValueColumn, slot); }
  double& internal(int64_t slot) { return cell<double>(kInternalColumn, slot); }
  int64_t& count(int64_t slot) { return cell<int64_t>(kCountColumn, slot); }
  uint8_t* flags(int64_t slot) { return row(kFlagsColumn, slot); }
  BlobId& blob(size_t column, int64_t slot) { return cell<BlobId>(column, slot); }

  // What a read reports as the entry's value. It stays finite, so that a weight of 0 cancels it.
  double total(int64_t slot) {
    if (!width(kInternalColumn)) return value(slot);
    return std::clamp(value(slot) + internal(slot), -DBL_MAX, DBL_MAX);
  }

  // If it throws, some columns have grown and others have not, which does no harm.
  void grow(size_t size) {
    if (size <= size_) return;
    for (Column& column : columns_) column.bytes.grow(size * column.width);
    size_ = size;
  }

  void clear() {
    size_ = 0;
    for (Column& column : columns_) column.bytes.clear();
  }

  size_t nbytes() const {
    size_t total = 0;
    for (const Column& column : columns_) total += column.bytes.nbytes();
    return total;
  }

 private:
  struct Column {
    size_t width;
    PagedArray<uint8_t> bytes;
  };

  template <class T>
  T& cell(size_t column, int64_t slot) {
    return reinterpret_cast<T*>(columns_[column].bytes.data())[slot];
  }

  size_t size_ = 0;  // Every column has at least this many rows.
  std::vector<Column> columns_;
};

}  // namespace ecore::episodic
