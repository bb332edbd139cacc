// The residual codec's records, for images in which most pixels change a little.
//
// A frame is cut into groups of 32 pixels. Each group is predicted from pixels above it, or from an
// earlier frame (its base). What the prediction misses is split into planes, and each block of 8
// values of a plane is packed at the fewest bits that hold them.
//
//   record: [Header | a code for each group | the packed blocks | padding]
//   code:   3 bits of predictor, then 1 and 3 bits of width for each block,
//           or 0 and 4 bits that count more groups, all of which are predicted exactly
//
// A record describes itself, so reading it needs only the frame's size. This encoding is part of
// the file format (docs/reference/file-format.md). Checking a record is O(groups).
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/paged_array.hpp"
#include "replay/frames/frame_patch.hpp"

namespace ecore::replay::residuals {

using frame_patch::read;

// How a frame's bytes make pixels.
enum Pixels : uint32_t { kBytes, kWords, kColoursLast, kColoursFirst };

// The planes of a pixel, which are as many as its bytes.
constexpr size_t planes_of(Pixels pixels) {
  return pixels == kBytes ? 1 : pixels == kWords ? 2 : 3;
}

// The bytes from one pixel to the next.
constexpr size_t stride_of(Pixels pixels) {
  return pixels == kColoursFirst ? 1 : planes_of(pixels);
}

// Calls work(constant), so that `work` is compiled for each kind of pixel.
template <class Work>
auto for_pixels(Pixels pixels, Work work) {
  switch (pixels) {
    case kBytes:
      return work(std::integral_constant<Pixels, kBytes>());
    case kWords:
      return work(std::integral_constant<Pixels, kWords>());
    case kColoursLast:
      return work(std::integral_constant<Pixels, kColoursLast>());
    default:
      return work(std::integral_constant<Pixels, kColoursFirst>());
  }
}

constexpr size_t kGroup = 32;  // pixels
constexpr size_t kBlock = 8;   // values, so a block takes as many bytes as a value takes bits
constexpr size_t kBlocksOfPlane = kGroup / kBlock;
constexpr size_t kPadding = 16;  // lets a decoder load whole vectors at the end of a record

constexpr uint64_t kPredictorMask = 7, kHasBlocks = 8;
constexpr size_t kHeadBits = 4, kWidthBits = 3, kMaxRun = 16;
constexpr size_t kPlaneBits = kBlocksOfPlane * kWidthBits;

// The bits of each value in a block, from the low bits of a code's widths. No width means 7 bits.
constexpr size_t bits_of(uint64_t widths) { return (widths & 7) == 7 ? 8 : widths & 7; }

constexpr size_t code_bytes(Pixels pixels) {
  return (kHeadBits + planes_of(pixels) * kPlaneBits + 7) / 8;
}

// Distances count pixels. Those within a frame are at least kGroup, so that a group never depends
// on itself.
struct Header {
  uint32_t pixels;
  uint32_t row;     // back to the pixel above
  uint32_t repeat;  // back to where the frame repeats itself, as tiles do
  int32_t shift;    // on to where the base shows the same thing, when the view has moved
  uint32_t codes_bytes;
};

// Records are saved in the pieces that patches are.
constexpr size_t record_bytes(size_t codes_bytes, size_t blocks_bytes) {
  return round_up(sizeof(Header) + codes_bytes + blocks_bytes + kPadding, frame_patch::kPieceBytes);
}

constexpr size_t num_groups(size_t count) { return (count + kGroup - 1) / kGroup; }

// The last group ends with the frame, so it may overlap the one before.
constexpr size_t group_start(size_t group, size_t count) {
  return std::min(group * kGroup, count - kGroup);
}

// Predicts pixel p as reference[p + offset]. A corrected predictor adds the error that this made
// one row above, which follows gradients and changes of light.
struct Predictor {
  enum Reference { kZeros, kOwnFrame, kBase } reference;
  int64_t offset;
  bool corrected;

  // Whether the group that starts at pixel `at` reads only pixels of a frame of `count`.
  bool reaches(int64_t at, int64_t count, int64_t row) const {
    const int64_t back = corrected ? row : 0;
    return at >= back && at + offset >= back && at + offset + int64_t{kGroup} <= count;
  }
};

constexpr size_t kPredictors = kPredictorMask + 1;

inline std::array<Predictor, kPredictors> predictors_of(const Header& header) {
  const int64_t above = -int64_t{header.row};
  return {{{Predictor::kZeros, 0, false},
           {Predictor::kOwnFrame, -int64_t{header.repeat}, false},
           {Predictor::kOwnFrame, above, false},
           {Predictor::kOwnFrame, above, true},
           {Predictor::kBase, 0, false},
           {Predictor::kBase, 0, true},
           {Predictor::kBase, header.shift, false},
           {Predictor::kBase, header.shift, true}}};
}

// Whether decoding stays within the record, its base and its frame, and writes all of the frame.
inline bool is_valid(const uint8_t* record, size_t size, size_t frame_bytes) {
  if (size < sizeof(Header)) return false;
  const auto header = read<Header>(record);
  if (header.pixels > kColoursFirst || header.row < kGroup || header.repeat < kGroup) return false;
  const auto pixels = static_cast<Pixels>(header.pixels);
  const size_t planes = planes_of(pixels), count = frame_bytes / planes;
  if (frame_bytes % planes != 0 || count < kGroup) return false;
  if (record_bytes(header.codes_bytes, 0) > size) return false;

  const auto predictors = predictors_of(header);
  size_t group = 0, used = 0, blocks_bytes = 0;
  while (used < header.codes_bytes) {
    const auto code = read<uint64_t>(record + sizeof(Header) + used);
    size_t run = 1;
    if (code & kHasBlocks) {
      for (size_t block = 0; block < planes * kBlocksOfPlane; ++block) {
        blocks_bytes += bits_of(code >> (kHeadBits + block * kWidthBits));
      }
      used += code_bytes(pixels);
    } else {
      run += (code >> kHeadBits) % kMaxRun;
      ++used;
    }
    for (; run > 0; --run, ++group) {
      const size_t at = group_start(group, count);
      if (!predictors[code & kPredictorMask].reaches(at, count, header.row)) return false;
    }
  }
  return group == num_groups(count) && used == header.codes_bytes &&
         record_bytes(used, blocks_bytes) == size;
}

}  // namespace ecore::replay::residuals
