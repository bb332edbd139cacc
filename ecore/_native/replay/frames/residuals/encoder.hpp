// Writes a frame as a record of residuals, giving each group the predictor that packs it smallest.
//
// There is one encoder for every CPU, so stored bytes never depend on the machine.
// Complexity: O(frame bytes), with 8 trials for each group. It allocates only when constructed.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/paged_array.hpp"
#include "replay/frames/residuals/format.hpp"
#include "replay/frames/residuals/kernel_portable.hpp"
#include "replay/frames/residuals/survey.hpp"

namespace ecore::replay::residuals {

class Encoder {
 public:
  // No record will be over `max_bytes`, which may be 0.
  Encoder(Picture picture, size_t frame_bytes, size_t max_bytes)
      : picture_(picture),
        frame_bytes_(frame_bytes),
        count_(frame_bytes / planes_of(picture.pixels)),
        max_bytes_(count_ < kGroup || max_bytes < record_bytes(1, 0) ? 0 : max_bytes) {
    if (max_bytes_ == 0) return;
    record_ = filled(max_bytes_ + kSlack);
    blocks_ = filled(max_bytes_ + kSlack);
    if (planes_of(picture.pixels) == 3) colours_ = filled(2 * frame_bytes);
  }

  // Returns the size of record(), or 0 if that would be over `budget`.
  size_t encode(const uint8_t* base, const uint8_t* frame, size_t budget) noexcept {
    budget = std::min(budget, max_bytes_);
    if (budget < record_bytes(1, 0)) return 0;
    const Survey survey(picture_, frame, base, frame_bytes_);
    if (survey.is_noise()) return 0;
    const Header header{picture_.pixels, static_cast<uint32_t>(picture_.above()),
                        static_cast<uint32_t>(survey.repeat()),
                        static_cast<int32_t>(survey.shift()), 0};
    return for_pixels(picture_.pixels, [&](auto kind) {
      constexpr Pixels kPixels = decltype(kind)::value;
      if constexpr (planes_of(kPixels) == 3) {
        base = split_colours<kPixels>(base, count_, colours_.data());
        frame = split_colours<kPixels>(frame, count_, colours_.data() + frame_bytes_);
      }
      return encode_groups<kPixels>(header, base, frame, budget);
    });
  }

  const uint8_t* record() const { return record_.data(); }

 private:
  static constexpr size_t kSlack = 4 * kGroup;  // one group is written before the budget is checked

  // Sixteen bytes as one vector, which every CPU that we support has.
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using SignedBytes = int8_t __attribute__((vector_size(16)));
  using Longs = uint64_t __attribute__((vector_size(16)));

  // A group's residuals under one predictor, plane after plane.
  template <size_t kPlanes>
  struct Trial {
    alignas(16) uint8_t values[kPlanes * kGroup];
    uint8_t spans[kPlanes * kBlocksOfPlane];  // each needs as many bits as its block's values do
    size_t bytes;
  };

  static constexpr auto kBitsOfSpan = [] {
    std::array<uint8_t, 256> table{};
    for (size_t span = 1; span < table.size(); ++span) {
      table[span] = span < 64 ? table[span / 2] + 1 : 8;
    }
    return table;
  }();

  static PagedArray<uint8_t> filled(size_t size) {
    PagedArray<uint8_t> array(size);
    array.grow(size);
    return array;
  }

  // Writes the planes G, R - G and B - G. Predictors are sums, so they work on these as on colours.
  template <Pixels kPixels>
  static const uint8_t* split_colours(const uint8_t* __restrict frame, size_t count,
                                      uint8_t* __restrict planes) {
    constexpr size_t kStride = stride_of(kPixels);
    const size_t colour = kPixels == kColoursFirst ? count : 1;
    for (size_t i = 0; i < count; ++i) {
      const uint8_t green = frame[i * kStride + colour];
      planes[i] = green;
      planes[count + i] = frame[i * kStride] - green;
      planes[2 * count + i] = frame[i * kStride + 2 * colour] - green;
    }
    return planes;
  }

  // The residuals of the 32 values at `own`. Null means zeros, and a `row` of 0 no correction.
  template <class Value>
  static ECORE_INLINE void subtract(const uint8_t* own, const uint8_t* reference, size_t row,
                                    Value* residuals) {
    typedef Value Vector __attribute__((vector_size(16)));
    for (size_t at = 0; at < kGroup * sizeof(Value); at += sizeof(Vector)) {
      Vector values = read<Vector>(own + at);
      if (reference) values -= read<Vector>(reference + at);
      if (row) values -= read<Vector>(own + at - row) - read<Vector>(reference + at - row);
      std::memcpy(residuals + at / sizeof(Value), &values, sizeof values);
    }
  }

  // Gives up once the blocks take `limit` bytes.
  template <Pixels kPixels, size_t kPlanes>
  ECORE_INLINE void attempt(const uint8_t* own, const uint8_t* reference, size_t row, size_t limit,
                            Trial<kPlanes>& trial) const {
    if constexpr (kPixels == kWords) {
      uint16_t words[kGroup];
      subtract(own, reference, row, words);
      for (size_t i = 0; i < kGroup; ++i) {
        trial.values[i] = words[i];
        trial.values[kGroup + i] = static_cast<uint16_t>(words[i] + 128) >> 8;
      }
    }
    size_t bytes = 0;
    for (size_t plane = 0; plane < kPlanes && bytes < limit; ++plane) {
      uint8_t* values = trial.values + plane * kGroup;
      if constexpr (kPixels != kWords) {
        subtract(own + plane * count_, reference ? reference + plane * count_ : nullptr, row,
                 values);
      }
      for (size_t pair = 0; pair < 2; ++pair) {
        // This maps 0, -1, 1, -2... to 0, 1, 2, 3..., and then ORs each block into its first byte.
        const auto v = read<Bytes>(values + pair * sizeof(Bytes));
        Longs spans = (Longs)((v + v) ^ (Bytes)((SignedBytes)v < 0));
        spans |= spans >> 32;
        spans |= spans >> 16;
        spans |= spans >> 8;
        for (size_t i = 0; i < 2; ++i) {
          const uint8_t span = spans[i];
          trial.spans[plane * kBlocksOfPlane + 2 * pair + i] = span;
          bytes += kBitsOfSpan[span];
        }
      }
    }
    trial.bytes = bytes;
  }

  // Joins the low `bits` bits of 8 bytes, by doubling their runs three times.
  static uint64_t pack(uint64_t values, size_t bits) {
    constexpr uint64_t kOnes = 0x00FF00FF00FF00FF, kTwos = 0x0000FFFF0000FFFF, kFours = 0xFFFFFFFF;
    values &= ((1 << bits) - 1) * kEachByte;
    values = (values & kOnes) | (values >> 8 & kOnes) << bits;
    values = (values & kTwos) | (values >> 16 & kTwos) << 2 * bits;
    return (values & kFours) | (values >> 32) << 4 * bits;
  }

  // Appends the blocks, and returns their widths.
  template <size_t kPlanes>
  static uint64_t write_blocks(const Trial<kPlanes>& trial, uint8_t*& blocks) {
    uint64_t widths = 0;
    for (size_t block = 0; block < kPlanes * kBlocksOfPlane; ++block) {
      const size_t bits = kBitsOfSpan[trial.spans[block]];
      const uint64_t packed = pack(read<uint64_t>(trial.values + block * kBlock), bits);
      std::memcpy(blocks, &packed, sizeof packed);
      blocks += bits;
      widths |= std::min<uint64_t>(bits, 7) << block * kWidthBits;
    }
    return widths;
  }

  template <Pixels kPixels>
  size_t encode_groups(Header header, const uint8_t* base, const uint8_t* frame, size_t budget) {
    constexpr int64_t kStride = kPixels == kWords ? 2 : 1;
    const auto predictors = predictors_of(header);
    uint8_t* const first_code = record_.data() + sizeof(Header);
    uint8_t *codes = first_code, *blocks = blocks_.data();
    uint8_t* run = nullptr;  // the last code, if it may count more groups
    Trial<planes_of(kPixels)> trials[2], *best = trials, *other = trials + 1;
    size_t chosen = 0;
    for (size_t group = 0; group < num_groups(count_); ++group) {
      const int64_t at = group_start(group, count_);
      best->bytes = SIZE_MAX;
      // The last group's predictor goes first, since it wins most often and may continue a run.
      for (size_t i = 0, first = chosen; i < kPredictors && best->bytes > 0; ++i) {
        const Predictor& predictor = predictors[first ^ i];
        if (!predictor.reaches(at, count_, header.row)) continue;
        const uint8_t* reference = predictor.reference == Predictor::kBase ? base : frame;
        reference += (at + predictor.offset) * kStride;
        attempt<kPixels>(frame + at * kStride,
                         predictor.reference == Predictor::kZeros ? nullptr : reference,
                         predictor.corrected ? header.row * kStride : 0, best->bytes, *other);
        if (other->bytes >= best->bytes) continue;
        std::swap(best, other);
        chosen = first ^ i;
      }
      if (best->bytes > 0) {
        const uint64_t code = chosen | kHasBlocks | write_blocks(*best, blocks) << kHeadBits;
        std::memcpy(codes, &code, sizeof code);
        codes += code_bytes(kPixels);
        run = nullptr;
      } else if (run && (*run & kPredictorMask) == chosen && *run < (kMaxRun - 1) << kHeadBits) {
        *run += 1 << kHeadBits;
      } else {
        run = codes++;
        *run = chosen;
      }
      if (record_bytes(codes - first_code, blocks - blocks_.data()) > budget) return 0;
    }
    header.codes_bytes = codes - first_code;
    std::memcpy(record_.data(), &header, sizeof header);
    const size_t size = record_bytes(header.codes_bytes, blocks - blocks_.data());
    std::fill(std::copy(blocks_.data(), blocks, codes), record_.data() + size, 0);
    return size;
  }

  Picture picture_;
  size_t frame_bytes_, count_, max_bytes_;
  PagedArray<uint8_t> record_, blocks_;
  PagedArray<uint8_t> colours_;  // the planes of the base, then those of the frame
};

}  // namespace ecore::replay::residuals
