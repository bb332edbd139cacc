// What a call gives for some of a value memory's columns. It borrows the caller's arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ecore::episodic {

// A call's values for one column, one for each row: `blobs` for a column of those, or else `rows`.
struct ColumnInput {
  size_t column;
  const uint8_t* rows;
  const std::string_view* blobs;
};

struct ColumnInputs {
  const ColumnInput* first = nullptr;
  size_t count = 0;

  const ColumnInput* begin() const { return first; }
  const ColumnInput* end() const { return first + count; }
};

}  // namespace ecore::episodic
