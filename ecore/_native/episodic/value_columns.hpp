// What a value memory keeps beside each key of one table.
//
// Layout: one array of fixed-width rows per column, by slot. An unused column has width 0.
//   value     float64   the return, or the external value
//   internal  float64   the internal value of count-based exploration
//   count     int64     how many writes the entry has had
//   flags     a byte per action, 1 where that action was ever the best
//   payload   bytes that only the user interprets
// Payloads of any length have a BlobColumn instead.
// Invariant: every column has a row for each live slot of its table.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/paged_array.hpp"
#include "episodic/blob_column.hpp"
#include "episodic/lru_list.hpp"

namespace ecore::episodic {

enum class Column { value, internal, count, flags, payload };
inline constexpr size_t kColumns = 5;

class ValueColumns {
 public:
  ValueColumns(size_t capacity, bool has_internal, size_t num_flags, size_t payload_bytes,
               bool has_blobs)
      : widths_{sizeof(double), has_internal ? sizeof(double) : 0, sizeof(int64_t), num_flags,
                payload_bytes} {
    for (size_t c = 0; c < kColumns; ++c) bytes_[c] = PagedArray<uint8_t>(capacity * widths_[c]);
    if (has_blobs) blobs_ = std::make_unique<BlobColumn>(capacity);
  }

  size_t width(Column column) const { return widths_[static_cast<size_t>(column)]; }

  uint8_t* row(Column column, int64_t slot) {
    return bytes_[static_cast<size_t>(column)].data() + slot * width(column);
  }

  double& value(int64_t slot) { return *reinterpret_cast<double*>(row(Column::value, slot)); }
  double& internal(int64_t slot) { return *reinterpret_cast<double*>(row(Column::internal, slot)); }
  int64_t& count(int64_t slot) { return *reinterpret_cast<int64_t*>(row(Column::count, slot)); }
  uint8_t* flags(int64_t slot) { return row(Column::flags, slot); }
  BlobColumn& blobs() { return *blobs_; }

  // What a read reports as the entry's value. It stays finite, so that a weight of 0 cancels it.
  double total(int64_t slot) {
    if (!width(Column::internal)) return value(slot);
    return std::clamp(value(slot) + internal(slot), -DBL_MAX, DBL_MAX);
  }

  // If it throws, some columns have grown and others have not, which does no harm.
  void grow(size_t size) {
    if (size <= size_) return;
    for (size_t c = 0; c < kColumns; ++c) bytes_[c].grow(size * widths_[c]);
    if (blobs_) blobs_->grow(size);
    size_ = size;
  }

  void clear() {
    size_ = 0;
    for (auto& column : bytes_) column.clear();
    if (blobs_) blobs_->clear();
  }

  size_t nbytes() const {
    size_t total = blobs_ ? blobs_->nbytes() : 0;
    for (const auto& column : bytes_) total += column.nbytes();
    return total;
  }

 private:
  size_t size_ = 0;  // Every column has at least this many rows.
  std::array<size_t, kColumns> widths_;
  std::array<PagedArray<uint8_t>, kColumns> bytes_;
  std::unique_ptr<BlobColumn> blobs_;
};

}  // namespace ecore::episodic
