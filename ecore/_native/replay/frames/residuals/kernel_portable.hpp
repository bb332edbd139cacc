// Decodes one group of pixels in plain C++. The vector kernels give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "replay/frames/residuals/format.hpp"

namespace ecore::replay::residuals {

// A group's prediction is first + second - third.
struct Terms {
  const uint8_t *first, *second, *third;
  size_t pitch;  // the bytes between the planes of kColoursFirst
};

constexpr uint64_t kEachByte = 0x0101010101010101;

struct PortableKernel {
  // Writes the prediction plus the blocks, whose `widths` may all be 0. Returns the next blocks.
  template <Pixels kPixels, bool kWithBlocks>
  static const uint8_t* decode(Terms terms, uint64_t widths, const uint8_t* blocks, uint8_t* out,
                               size_t out_pitch) {
    constexpr size_t kPlanes = planes_of(kPixels);
    uint8_t planes[kPlanes * kGroup] = {};
    for (size_t at = 0; kWithBlocks && at < sizeof planes; at += kBlock, widths >>= kWidthBits) {
      const uint64_t values = unpack(read<uint64_t>(blocks), bits_of(widths));
      std::memcpy(planes + at, &values, kBlock);
      blocks += bits_of(widths);
    }
    if constexpr (kPixels == kBytes) {
      add<uint8_t>(terms, 0, planes, out);
    } else if constexpr (kPixels == kWords) {
      uint16_t words[kGroup];
      for (size_t i = 0; i < kGroup; ++i) {
        words[i] = static_cast<int8_t>(planes[i]) + 256 * planes[kGroup + i];
      }
      add<uint16_t>(terms, 0, words, out);
    } else {
      constexpr bool kLast = kPixels == kColoursLast;
      constexpr size_t kPixel = kLast ? 3 : 1, kColour = kLast ? 1 : kGroup;
      uint8_t colours[3 * kGroup];
      for (size_t i = 0; i < kGroup; ++i) {
        colours[i * kPixel] = planes[i] + planes[kGroup + i];
        colours[i * kPixel + kColour] = planes[i];
        colours[i * kPixel + 2 * kColour] = planes[i] + planes[2 * kGroup + i];
      }
      for (size_t k = 0; k < 3; ++k) {
        add<uint8_t>(terms, k * (kLast ? kGroup : terms.pitch), colours + k * kGroup,
                     out + k * (kLast ? kGroup : out_pitch));
      }
    }
    return blocks;
  }

 private:
  // Spreads 8 signed values of `bits` bits over 8 bytes, by halving their runs three times.
  static uint64_t unpack(uint64_t packed, size_t bits) {
    const auto low = [](size_t count) { return (uint64_t{1} << count) - 1; };
    const uint64_t fours = low(4 * bits), twos = low(2 * bits) * 0x0000000100000001;
    const uint64_t ones = low(bits) * 0x0001000100010001;
    packed = (packed & fours) | (packed >> 4 * bits & fours) << 32;
    packed = (packed & twos) | (packed >> 2 * bits & twos) << 16;
    packed = (packed & ones) | (packed >> bits & ones) << 8;
    const uint64_t negative = packed >> (bits - (bits > 0)) & kEachByte;
    return packed | negative * (0xFF << bits & 0xFF);
  }

  template <class Value>
  static void add(Terms terms, size_t offset, const Value* residuals, uint8_t* out) {
    Value sums[kGroup];
    for (size_t i = 0, at = offset; i < kGroup; ++i, at += sizeof(Value)) {
      sums[i] = read<Value>(terms.first + at) + read<Value>(terms.second + at) -
                read<Value>(terms.third + at) + residuals[i];
    }
    std::memcpy(out, sums, sizeof sums);
  }
};

}  // namespace ecore::replay::residuals
