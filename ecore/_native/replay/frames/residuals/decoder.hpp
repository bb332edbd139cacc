// Turns a record of residuals and its base into a frame, on the CPU's best kernel.
//
// Complexity: O(frame bytes), in one pass.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/runtime.hpp"
#include "replay/frames/lookahead.hpp"
#include "replay/frames/residuals/format.hpp"
#include "replay/frames/residuals/kernel_avx2.hpp"
#include "replay/frames/residuals/kernel_neon.hpp"
#include "replay/frames/residuals/kernel_portable.hpp"

namespace ecore::replay::residuals {

// Makes every predictor the same sum of three terms, so that choosing one needs no branch.
class TermTable {
 public:
  TermTable(const Header& header, size_t stride, size_t pitch, const uint8_t* base,
            const uint8_t* frame)
      : pitch_(pitch) {
    const auto predictors = predictors_of(header);
    const uintptr_t row = header.row * stride;
    for (size_t i = 0; i < kPredictors; ++i) {
      const auto [reference, offset, corrected] = predictors[i];
      const bool zeros = reference == Predictor::kZeros;
      const uint8_t* start = zeros ? kZeros : reference == Predictor::kBase ? base : frame;
      const uintptr_t first = address(start) + static_cast<uintptr_t>(offset) * stride;
      entries_[i] = {first, corrected ? address(frame) - row : first,
                     corrected ? first - row : first, zeros ? 0 : SIZE_MAX};
    }
  }

  // The terms of the group that starts `at` bytes into the frame.
  ECORE_INLINE Terms at(uint64_t code, size_t at) const {
    const Entry& entry = entries_[code & kPredictorMask];
    at &= entry.mask;
    return {pointer(entry.first + at), pointer(entry.second + at), pointer(entry.third + at),
            pitch_ & entry.mask};
  }

 private:
  // These are integers because a term's address for the first pixel may lie outside its frame.
  struct Entry {
    uintptr_t first, second, third, mask;
  };

  static constexpr uint8_t kZeros[3 * kGroup] = {};

  static uintptr_t address(const uint8_t* bytes) { return reinterpret_cast<uintptr_t>(bytes); }
  static const uint8_t* pointer(uintptr_t at) { return reinterpret_cast<const uint8_t*>(at); }

  Entry entries_[kPredictors];
  size_t pitch_;
};

template <class Kernel, Pixels kPixels>
ECORE_INLINE void decode_groups(const uint8_t* record, const uint8_t* base, size_t frame_bytes,
                                uint8_t* frame, Lookahead& ahead) {
  constexpr size_t kStride = stride_of(kPixels), kStep = kGroup * kStride, kBytesAhead = 2048;
  constexpr size_t kLines = (kGroup * planes_of(kPixels) + kCacheLine - 1) / kCacheLine;
  const auto header = read<Header>(record);
  const size_t count = frame_bytes / planes_of(kPixels), last = (count - kGroup) * kStride;
  const TermTable terms(header, kStride, count, base, frame);
  const uint8_t* codes = record + sizeof(Header);
  const uint8_t* const end = codes + header.codes_bytes;
  const uint8_t* blocks = end;
  for (size_t next = 0; codes < end;) {
    const auto code = read<uint64_t>(codes);
    for (size_t line = 0; line < kLines; ++line) {
      prefetch(frame + next + kBytesAhead + line * kCacheLine);
    }
    ahead.fetch<kLines>();
    if (code & kHasBlocks) {
      const size_t at = std::min(next, last);
      blocks = Kernel::template decode<kPixels, true>(terms.at(code, at), code >> kHeadBits, blocks,
                                                      frame + at, count);
      codes += code_bytes(kPixels);
      next += kStep;
      continue;
    }
    for (size_t run = 1 + (code >> kHeadBits) % kMaxRun; run > 0; --run, next += kStep) {
      const size_t at = std::min(next, last);
      Kernel::template decode<kPixels, false>(terms.at(code, at), 0, blocks, frame + at, count);
    }
    ++codes;
  }
}

#ifdef ECORE_X86
template <Pixels kPixels>
ECORE_TARGET_AVX2 __attribute__((flatten)) void decode_avx2(const uint8_t* record,
                                                            const uint8_t* base, size_t frame_bytes,
                                                            uint8_t* frame, Lookahead& ahead) {
  decode_groups<Avx2Kernel, kPixels>(record, base, frame_bytes, frame, ahead);
}
#endif

// Requires a record that Encoder made or is_valid() accepts, and a base apart from the frame.
// Meanwhile it fetches a group's worth of `ahead` for each code, rounded up to whole cache lines.
inline void decode(const uint8_t* record, const uint8_t* base, size_t frame_bytes, uint8_t* frame,
                   Lookahead& ahead) noexcept {
  for_pixels(static_cast<Pixels>(read<Header>(record).pixels), [&](auto kind) {
    constexpr Pixels kPixels = decltype(kind)::value;
#if defined(ECORE_X86)
    if (use_avx2()) return decode_avx2<kPixels>(record, base, frame_bytes, frame, ahead);
#elif defined(ECORE_NEON)
    if (simd_level() == Simd::neon) {
      return decode_groups<NeonKernel, kPixels>(record, base, frame_bytes, frame, ahead);
    }
#endif
    decode_groups<PortableKernel, kPixels>(record, base, frame_bytes, frame, ahead);
  });
}

}  // namespace ecore::replay::residuals
