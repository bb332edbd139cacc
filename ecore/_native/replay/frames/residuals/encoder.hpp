// Writes a frame as a record of residuals, giving each group the predictor that packs it smallest.
//
// Every CPU runs the same code, on its widest vectors, so stored bytes never depend on the machine.
// Complexity: O(frame bytes), with up to 8 trials for each group. It allocates only when
// constructed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/paged_array.hpp"
#include "base/runtime.hpp"
#include "replay/frames/residuals/format.hpp"
#include "replay/frames/residuals/group.hpp"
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
    return for_pixels(picture_.pixels, [&](auto kind) {
      constexpr Pixels kPixels = decltype(kind)::value;
#ifdef ECORE_X86
      if constexpr (planes_of(kPixels) == 3) {
        if (simd_level() == Simd::avx512) return encode_avx512<kPixels>(base, frame, budget);
      }
      if (use_avx2()) return encode_avx2<kPixels>(base, frame, budget);
#endif
      return encode_frame<kPixels, 16>(base, frame, budget);
    });
  }

  const uint8_t* record() const { return record_.data(); }

 private:
  static constexpr size_t kSlack = 4 * kGroup;  // one group is written before the budget is checked

#ifdef ECORE_X86
  template <Pixels kPixels>
  ECORE_TARGET_AVX2
      __attribute__((flatten)) size_t encode_avx2(const uint8_t* base, const uint8_t* frame,
                                                  size_t budget) {
    return encode_frame<kPixels, 32>(base, frame, budget);
  }

  // The vectors are no wider, but there are enough registers for the three planes of a colour.
  template <Pixels kPixels>
  ECORE_TARGET_AVX512 __attribute__((flatten)) size_t encode_avx512(const uint8_t* base,
                                                                    const uint8_t* frame,
                                                                    size_t budget) {
    return encode_frame<kPixels, 32>(base, frame, budget);
  }
#endif

  template <Pixels kPixels, size_t kVectorBytes>
  ECORE_INLINE size_t encode_frame(const uint8_t* base, const uint8_t* frame, size_t budget) {
    const Survey survey(picture_, frame, base, frame_bytes_);
    if (survey.is_noise()) return 0;
    const Header header{picture_.pixels, static_cast<uint32_t>(picture_.above()),
                        static_cast<uint32_t>(survey.repeat()),
                        static_cast<int32_t>(survey.shift()), 0};
    if constexpr (planes_of(kPixels) == 3) {
      base = split_colours<kPixels>(base, count_, colours_.data());
      frame = split_colours<kPixels>(frame, count_, colours_.data() + frame_bytes_);
    }
    return encode_groups<kPixels, kVectorBytes>(header, base, frame, budget);
  }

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

  template <Pixels kPixels, size_t kVectorBytes>
  ECORE_INLINE size_t encode_groups(Header header, const uint8_t* base, const uint8_t* frame,
                                    size_t budget) {
    constexpr int64_t kStride = kPixels == kWords ? 2 : 1;
    // Colours make each trial three times as long, so they skip the predictors that seldom win.
    constexpr size_t kTried = planes_of(kPixels) == 3 ? 0b01110110 : 0b11111111;
    const auto predictors = predictors_of(header);
    const size_t count = count_;
    Group<kPixels, kVectorBytes> trials;
    const auto predict = [&](size_t i, int64_t at) __attribute__((always_inline)) {
      const auto [reference, offset, corrected] = predictors[i];
      if (!predictors[i].reaches(at, count, header.row)) return false;
      const uint8_t* start = reference == Predictor::kBase ? base : frame;
      trials.predict(i, frame + at * kStride,
                     reference == Predictor::kZeros ? nullptr : start + (at + offset) * kStride,
                     corrected ? header.row * kStride : 0, count);
      return true;
    };
    uint8_t* const first_code = record_.data() + sizeof(Header);
    uint8_t *codes = first_code, *blocks = blocks_.data();
    uint8_t* run = nullptr;  // the last code, if it may count more groups
    size_t chosen = 0;
    for (size_t group = 0; group < num_groups(count); ++group) {
      const int64_t at = group_start(group, count);
      // The last group's predictor wins a tie, since it may continue a run. The low bits of `best`
      // tell the winner from it, and the rest are its size.
      size_t best = run && predict(chosen, at) && trials.is_exact(chosen) ? 0 : SIZE_MAX;
      if (best > 0) {
        uint64_t sizes = 0;  // A predictor that cannot reach gets a size that never wins.
#pragma GCC unroll 8
        for (size_t i = 0; i < kPredictors; ++i) {
          if (kTried >> i & 1 && !predict(i, at)) sizes |= uint64_t{0xFF} << 8 * i;
        }
        sizes |= trials.template measure<kTried>();
#pragma GCC unroll 8
        for (size_t i = 0; i < kPredictors; ++i) {
          const size_t size = sizes >> 8 * i & 0xFF;
          if (kTried >> i & 1) best = std::min(best, size * kPredictors + (i ^ chosen));
        }
      }
      chosen ^= best % kPredictors;
      if (best >= kPredictors) {
        const uint64_t widths = trials.write(chosen, blocks);
        const uint64_t code = chosen | kHasBlocks | widths << kHeadBits;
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
