// The column whose values are the keys of a buffer's kNN index, and what makes a key valid.
//
// Layout: a value is `dim` numbers of the declared dtype, maybe unaligned. Its key is those numbers
// rounded to float32.
// Complexity: O(dim) a value.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>

#include "knn/key_limit.hpp"
#include "replay/options.hpp"

namespace ecore::replay {

class KeyColumn {
 public:
  explicit KeyColumn(const Settings& settings)
      : column_(settings.number("column")),
        dim_(settings.number("dim")),
        is_cosine_(settings.is("metric", "cosine")),
        name_(settings.words.at("field")),
        convert_(converter_for(settings.words.at("dtype"))),
        dtype_(settings.words.at("dtype")) {}

  size_t column() const { return column_; }
  size_t dim() const { return dim_; }
  bool is_cosine() const { return is_cosine_; }
  const std::string& name() const { return name_; }

  // Writes `dim` floats.
  void to_key(const uint8_t* value, float* key) const { convert_(value, 0, dim_, key); }

  // Says what this value should have been and what it is, or is empty if its key is valid.
  std::string fault(const uint8_t* value) const {
    float block[kBlock];
    bool has_direction = !is_cosine_;
    for (size_t begin = 0; begin < dim_; begin += kBlock) {
      const size_t count = std::min(kBlock, dim_ - begin);
      convert_(value, begin, count, block);
      if (!are_in_range(block, count)) return describe_range_fault(block, begin);
      if (!has_direction) has_direction = has_nonzero(block, count);
    }
    return has_direction ? "" : "must not be all zeros under metric='cosine', got a zero vector";
  }

  // Whether the value has an integer that float32 would round, and so merge with its neighbours.
  bool would_round(const uint8_t* value) const {
    if (dtype_[0] == 'f') return false;
    return dtype_ == "int32"    ? has_inexact<int32_t>(value)
           : dtype_ == "uint32" ? has_inexact<uint32_t>(value)
           : dtype_ == "int64"  ? has_inexact<int64_t>(value)
                                : dtype_ == "uint64" && has_inexact<uint64_t>(value);
  }

  bool is_valid(const float* key) const {
    return are_in_range(key, dim_) && (!is_cosine_ || has_nonzero(key, dim_));
  }

 private:
  static constexpr size_t kBlock = 256;

  using Convert = void (*)(const uint8_t* value, size_t begin, size_t count, float* out);

  // NumPy takes any byte but 0 for True.
  struct Boolean {
    uint8_t byte;
    explicit operator float() const { return byte != 0; }
  };

  struct Half {
    uint16_t bits;
    explicit operator float() const {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      // Each factor is a power of two, so the products are exact.
      const float size = exponent == 0   ? fraction * 0x1p-24f
                         : exponent < 31 ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                         : fraction == 0 ? INFINITY
                                         : NAN;
      return bits >> 15 ? -size : size;
    }
  };

  template <class Number>
  static void convert(const uint8_t* value, size_t begin, size_t count, float* out) {
    for (size_t i = 0; i < count; ++i) {
      Number number;
      std::memcpy(&number, value + (begin + i) * sizeof number, sizeof number);
      out[i] = static_cast<float>(number);
    }
  }

  // The value is within the keys' limit, so its float converts back.
  template <class Integer>
  bool has_inexact(const uint8_t* value) const {
    for (size_t i = 0; i < dim_; ++i) {
      Integer number;
      std::memcpy(&number, value + i * sizeof number, sizeof number);
      if (static_cast<int64_t>(static_cast<float>(number)) != static_cast<int64_t>(number))
        return true;
    }
    return false;
  }

  static Convert converter_for(const std::string& dtype) {
    static constexpr std::pair<const char*, Convert> kConverters[] = {
        {"bool", convert<Boolean>},    {"int8", convert<int8_t>},     {"int16", convert<int16_t>},
        {"int32", convert<int32_t>},   {"int64", convert<int64_t>},   {"uint8", convert<uint8_t>},
        {"uint16", convert<uint16_t>}, {"uint32", convert<uint32_t>}, {"uint64", convert<uint64_t>},
        {"float16", convert<Half>},    {"float32", convert<float>},   {"float64", convert<double>}};
    for (const auto& [name, converter] : kConverters) {
      if (dtype == name) return converter;
    }
    throw std::invalid_argument("an index cannot read " + dtype);
  }

  // These two loops never stop early, so that the compiler can vectorise them.
  static bool are_in_range(const float* numbers, size_t count) {
    int outside = 0;
    for (size_t i = 0; i < count; ++i) outside |= !(std::fabs(numbers[i]) <= knn::kKeyLimit);
    return !outside;
  }

  static bool has_nonzero(const float* numbers, size_t count) {
    int found = 0;
    for (size_t i = 0; i < count; ++i) found |= numbers[i] != 0;
    return found;
  }

  static std::string describe_range_fault(const float* block, size_t begin) {
    size_t i = 0;
    while (are_in_range(block + i, 1)) ++i;
    char text[96];
    std::snprintf(text, sizeof text, "must be finite and within ±1e17, got %g at element %zu",
                  std::isnan(block[i]) ? NAN : block[i], begin + i);
    return text;
  }

  size_t column_, dim_;
  bool is_cosine_;
  std::string name_;
  Convert convert_;
  std::string dtype_;
};

}  // namespace ecore::replay
