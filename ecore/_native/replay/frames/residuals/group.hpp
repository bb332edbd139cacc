// One group's residuals under each predictor: the bytes that they would take, and their packing.
//
// It is written once, for vectors of any width, and every width gives the same bytes.
// Layout: a vector holds whole blocks, each in one 64-bit lane. Where it holds their widths, byte i
// of a lane is that of predictor i, so the bits of all predictors are counted at once.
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
  ECORE_INLINE void predict(size_t predictor, const uint8_t* own, const uint8_t* reference,
                            size_t row, size_t pitch) {
    auto& values = values_[predictor];
    if constexpr (kPixels == kWords) {
      uint16_t words[kGroup];
      subtract(own, reference, row, words);
      uint8_t planes[2 * kGroup];
      for (size_t i = 0; i < kGroup; ++i) {
        planes[i] = words[i];
        planes[kGroup + i] = static_cast<uint16_t>(words[i] + 128) >> 8;
      }
      std::memcpy(values, planes, sizeof planes);
    } else {
#pragma GCC unroll 3
      for (size_t plane = 0; plane < kPlanes; ++plane) {
        subtract(own + plane * pitch, reference ? reference + plane * pitch : nullptr, row,
                 reinterpret_cast<uint8_t*>(values[plane]));
      }
    }
  }

  // Whether that predictor missed nothing.
  ECORE_INLINE bool is_exact(size_t predictor) const {
    Longs any{};
#pragma GCC unroll 6
    for (size_t i = 0; i < kPlanes * kParts; ++i) any |= values_[predictor][i / kParts][i % kParts];
    if constexpr (kLanes == 4) return !(any[0] | any[1] | any[2] | any[3]);
    return !(any[0] | any[1]);
  }

  // Returns the size of each predictor's blocks, in its byte. `kTried` has a bit for each to count.
  template <size_t kTried>
  ECORE_INLINE uint64_t measure() {
    Longs sums{};
#pragma GCC unroll 6
    for (size_t i = 0; i < kPlanes * kParts; ++i) {
      Longs spans[kPredictors];
#pragma GCC unroll 8
      for (size_t p = 0; p < kPredictors; ++p) {
        // A value needs its bits up to the highest that differs from the one below it.
        const auto v = kTried >> p & 1 ? (Bytes)values_[p][i / kParts][i % kParts] : Bytes{};
        spans[p] = (Longs)((v + v) ^ v);
      }
      fold<4>(spans, 0x00000000FFFFFFFF);
      fold<2>(spans, 0x0000FFFF0000FFFF);
      fold<1>(spans, 0x00FF00FF00FF00FF);
      count_bits(spans[0]);
      sums += bits_[i] = spans[0];
    }
    if constexpr (kLanes == 4) return sums[0] + sums[1] + sums[2] + sums[3];
    return sums[0] + sums[1];
  }

  // Appends a measured predictor's blocks, and returns their widths. It may write 8 bytes more.
  ECORE_INLINE uint64_t write(size_t predictor, uint8_t*& blocks) const {
    Longs widths{};
#pragma GCC unroll 6
    for (size_t i = 0; i < kPlanes * kParts; ++i) {
      const Longs bits = bits_[i] >> 8 * predictor & 0xFF;
      Longs packed = values_[predictor][i / kParts][i % kParts];
      pack(packed, bits);
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const uint64_t block = packed[lane];
        std::memcpy(blocks, &block, sizeof block);
        blocks += reinterpret_cast<const uint8_t*>(&bits_[i])[lane * kBlock + predictor];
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
  static_assert(kPredictors == kBlock, "each predictor has one byte of a lane");

  template <class Value>
  struct VectorOf {
    typedef Value Type __attribute__((vector_size(kVectorBytes)));
  };
  using Bytes = typename VectorOf<uint8_t>::Type;
  using SignedBytes = typename VectorOf<int8_t>::Type;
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

  // Halves the vectors: each run of 2 * kHalf bytes becomes the OR of its halves, which leaves room
  // for that of another vector. `low` covers the first half of each run.
  template <size_t kHalf>
  static ECORE_INLINE void fold(Longs* spans, uint64_t low) {
#pragma GCC unroll 4
    for (size_t p = 0; p < kHalf; ++p) {
      const Longs a = spans[p], b = spans[p + kHalf];
      spans[p] = ((a | a >> 8 * kHalf) & low) | ((b | b << 8 * kHalf) & ~low);
    }
  }

  // Turns each byte into the number of its bits up to the highest that is set.
  static ECORE_INLINE void count_bits(Longs& spans) {
    // Bytes of 128 or more are lowered, since x86 compares only signed ones in a single step.
    const auto bytes = (Bytes)spans, most = Bytes{} + 64;
    const auto s = (SignedBytes)(bytes < most ? bytes : most);
    // A comparison that holds is -1. No block has 7 bits, so the last one counts twice.
    const SignedBytes low = (s > 0) + (s > 1) + (s > 3) + (s > 7), top = s > 63;
    spans = (Longs) - (low + (s > 15) + (s > 31) + top + top);
  }

  // Joins the low `bits` bits of each lane's 8 bytes, by doubling their runs three times.
  static ECORE_INLINE void pack(Longs& values, const Longs& bits) {
    constexpr uint64_t kOnes = 0x0001000100010001, kTwos = 0x0000FFFF0000FFFF, kFours = 0xFFFFFFFF;
    const Longs kept = ((Longs{} + kOnes) << bits) - kOnes;
    values = (values & kept) | (values >> 8 & kept) << bits;
    values = (values & kTwos) | (values >> 16 & kTwos) << (bits << 1);
    values = (values & kFours) | (values >> 32) << (bits << 2);
  }

  Longs values_[kPredictors][kPlanes][kParts] = {};
  Longs bits_[kPlanes * kParts];
};

}  // namespace ecore::replay::residuals
