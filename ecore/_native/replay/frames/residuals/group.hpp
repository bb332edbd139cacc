// One group's residuals under one predictor: the bytes that they would take, and their packing.
//
// It is written once, for vectors of any width, and every width gives the same bytes.
// Layout: a vector holds whole blocks, each in one 64-bit lane.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "replay/frames/residuals/format.hpp"

namespace ecore::replay::residuals {

template <Pixels kPixels, size_t kVectorBytes>
class Group {
 public:
  // Takes the 32 pixels at `own`, whose planes are `pitch` apart. A null `reference` means zeros,
  // and a `row` of 0 no correction.
  ECORE_INLINE Group(const uint8_t* own, const uint8_t* reference, size_t row, size_t pitch) {
    if constexpr (kPixels == kWords) {
      uint16_t words[kGroup];
      subtract(own, reference, row, words);
      uint8_t planes[2 * kGroup];
      for (size_t i = 0; i < kGroup; ++i) {
        planes[i] = words[i];
        planes[kGroup + i] = static_cast<uint16_t>(words[i] + 128) >> 8;
      }
      std::memcpy(values_, planes, sizeof planes);
    } else {
#pragma GCC unroll 3
      for (size_t plane = 0; plane < kPlanes; ++plane) {
        subtract(own + plane * pitch, reference ? reference + plane * pitch : nullptr, row,
                 reinterpret_cast<uint8_t*>(values_[plane]));
      }
    }
#pragma GCC unroll 2
    for (size_t part = 0; part < kParts; ++part) count_bits(part);
  }

  // The size of its blocks.
  ECORE_INLINE size_t bytes() const {
    Longs sums = bits_[0];
    if constexpr (kParts == 2) sums += bits_[1];
    uint64_t sum = sums[0] + sums[1];
    if constexpr (kLanes == 4) sum += sums[2] + sums[3];
    return sum * 0x0001000100010001 >> 48;
  }

  // Appends the blocks, and returns their widths. It may write 8 bytes past the last.
  ECORE_INLINE uint64_t write(uint8_t*& blocks) const {
    Longs widths{};
#pragma GCC unroll 6
    for (size_t i = 0; i < kPlanes * kParts; ++i) {
      const Longs bits = bits_[i % kParts] >> 16 * (i / kParts) & 0xFFFF;
      Longs packed = values_[i / kParts][i % kParts];
      pack(packed, bits);
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const uint64_t block = packed[lane];
        std::memcpy(blocks, &block, sizeof block);
        blocks += bits[lane];
      }
      widths |= (bits - (bits >> 3)) << i * kLanes * kWidthBits;  // 8 bits are written as 7.
    }
    uint64_t joined = 0;
#pragma GCC unroll 4
    for (size_t lane = 0; lane < kLanes; ++lane) joined |= widths[lane] << lane * kWidthBits;
    return joined;
  }

 private:
  static constexpr size_t kPlanes = planes_of(kPixels), kParts = kGroup / kVectorBytes;
  static constexpr size_t kLanes = kVectorBytes / kBlock;

  template <class Value>
  struct VectorOf {
    typedef Value Type __attribute__((vector_size(kVectorBytes)));
  };
  using Bytes = typename VectorOf<uint8_t>::Type;
  using Shorts = typename VectorOf<int16_t>::Type;
  using Longs = typename VectorOf<uint64_t>::Type;

  template <class Value>
  static ECORE_INLINE void subtract(const uint8_t* own, const uint8_t* reference, size_t row,
                                    Value* residuals) {
#pragma GCC unroll 4
    for (size_t at = 0; at < kGroup * sizeof(Value); at += kVectorBytes) {
      typename VectorOf<Value>::Type values, term;
      std::memcpy(&values, own + at, sizeof values);
      if (reference) std::memcpy(&term, reference + at, sizeof term), values -= term;
      if (row) std::memcpy(&term, own + at - row, sizeof term), values -= term;
      if (row) std::memcpy(&term, reference + at - row, sizeof term), values += term;
      std::memcpy(residuals + at / sizeof(Value), &values, sizeof values);
    }
  }

  // Gives each lane of bits_ the bits that its block needs, in one 16-bit word for each plane.
  ECORE_INLINE void count_bits(size_t part) {
    Longs spans{};
#pragma GCC unroll 3
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      // A value needs its bits up to the highest that differs from the one below it. This marks
      // such bits, and then ORs each block into its plane's word.
      const auto v = (Bytes)values_[plane][part];
      Longs span = (Longs)((v + v) ^ v);
      span |= plane < 2 ? span >> 32 : span << 32;
      span |= plane == 1 ? span << 16 : span >> 16;
      spans |= span & uint64_t{0xFFFF} << 16 * plane;
    }
    const auto words = (Shorts)((spans | spans >> 8) & 0x00FF00FF00FF00FF);
    // A comparison that holds is -1. No block has 7 bits, so the last one counts twice.
    const Shorts low = (words > 0) + (words > 1) + (words > 3) + (words > 7), top = words > 63;
    bits_[part] = (Longs) - (low + (words > 15) + (words > 31) + top + top);
  }

  // Joins the low `bits` bits of each lane's 8 bytes, by doubling their runs three times.
  static ECORE_INLINE void pack(Longs& values, const Longs& bits) {
    constexpr uint64_t kOnes = 0x0001000100010001, kTwos = 0x0000FFFF0000FFFF, kFours = 0xFFFFFFFF;
    const Longs kept = ((Longs{} + kOnes) << bits) - kOnes;
    values = (values & kept) | (values >> 8 & kept) << bits;
    values = (values & kTwos) | (values >> 16 & kTwos) << (bits << 1);
    values = (values & kFours) | (values >> 32) << (bits << 2);
  }

  Longs values_[kPlanes][kParts];
  Longs bits_[kParts];
};

}  // namespace ecore::replay::residuals
