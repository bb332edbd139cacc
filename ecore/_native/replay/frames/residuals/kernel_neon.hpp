// Decodes one group of pixels with NEON, as kernel_portable.hpp does, with no branch.
#pragma once

#include "replay/frames/residuals/kernel_portable.hpp"

#ifdef ECORE_NEON
#include <arm_neon.h>

namespace ecore::replay::residuals {

// How a block becomes 8 signed words, for each width. A table look-up gives each value the two
// bytes that hold it, one shift moves it to their top, and another brings it down again.
struct alignas(16) BlockRecipe {
  uint8_t sources[16];
  int16_t up[8], down[8];
};

inline constexpr auto kBlockRecipes = [] {
  std::array<BlockRecipe, 1 << kWidthBits> recipes{};
  for (size_t width = 0; width < recipes.size(); ++width) {
    const int bits = bits_of(width);
    for (int i = 0; i < int{kBlock}; ++i) {
      recipes[width].sources[2 * i] = i * bits / 8;
      recipes[width].sources[2 * i + 1] = i * bits / 8 + 1;
      recipes[width].up[i] = 16 - bits - i * bits % 8;  // A shift by 16 gives 0.
      recipes[width].down[i] = bits - 16;
    }
  }
  return recipes;
}();

struct NeonKernel {
  template <Pixels kPixels, bool kWithBlocks>
  static const uint8_t* decode(Terms terms, uint64_t widths, const uint8_t* blocks, uint8_t* out,
                               size_t out_pitch) {
    constexpr size_t kPlanes = planes_of(kPixels);
    uint8x16_t planes[kPlanes][2] = {};
    if constexpr (kWithBlocks) {
      for (auto& plane : planes) {
        for (uint8x16_t& half : plane) half = unpack_pair(widths, blocks);
      }
    }
    for (size_t half = 0; half < 2; ++half) {
      const size_t at = 16 * half * stride_of(kPixels);
      if constexpr (kPixels == kBytes) {
        vst1q_u8(out + at, vaddq_u8(predict(terms, at), planes[0][half]));
      } else if constexpr (kPixels == kWords) {
        // The low byte is signed, so a negative one borrows from the high byte.
        const uint8x16_t low = planes[0][half];
        const uint8x16_t high = vaddq_u8(planes[1][half], vcltzq_s8(vreinterpretq_s8_u8(low)));
        add_words(terms, at, vzip1q_u8(low, high), out);
        add_words(terms, at + 16, vzip2q_u8(low, high), out);
      } else {
        const uint8x16_t green = planes[0][half];
        uint8x16x3_t colours = {
            {vaddq_u8(green, planes[1][half]), green, vaddq_u8(green, planes[2][half])}};
        if constexpr (kPixels == kColoursFirst) {
          for (size_t k = 0; k < 3; ++k) {
            const uint8x16_t predicted = predict(terms, at + k * terms.pitch);
            vst1q_u8(out + at + k * out_pitch, vaddq_u8(predicted, colours.val[k]));
          }
        } else {
          const uint8x16x3_t first = vld3q_u8(terms.first + at);
          const uint8x16x3_t second = vld3q_u8(terms.second + at);
          const uint8x16x3_t third = vld3q_u8(terms.third + at);
          for (size_t k = 0; k < 3; ++k) {
            colours.val[k] = vaddq_u8(vaddq_u8(colours.val[k], first.val[k]),
                                      vsubq_u8(second.val[k], third.val[k]));
          }
          vst3q_u8(out + at, colours);
        }
      }
    }
    return blocks;
  }

 private:
  // These two advance their arguments past the blocks that they read.
  static ECORE_INLINE uint8x16_t unpack_block(uint64_t& widths, const uint8_t*& blocks) {
    const BlockRecipe& recipe = kBlockRecipes[widths % kBlockRecipes.size()];
    const uint8x16_t pairs = vqtbl1q_u8(vld1q_u8(blocks), vld1q_u8(recipe.sources));
    blocks += bits_of(widths);
    widths >>= kWidthBits;
    const int16x8_t raised = vshlq_s16(vreinterpretq_s16_u8(pairs), vld1q_s16(recipe.up));
    return vreinterpretq_u8_s16(vshlq_s16(raised, vld1q_s16(recipe.down)));
  }

  static ECORE_INLINE uint8x16_t unpack_pair(uint64_t& widths, const uint8_t*& blocks) {
    const uint8x16_t low = unpack_block(widths, blocks);
    return vuzp1q_u8(low, unpack_block(widths, blocks));
  }

  static ECORE_INLINE uint8x16_t predict(Terms terms, size_t at) {
    const uint8x16_t correction = vsubq_u8(vld1q_u8(terms.second + at), vld1q_u8(terms.third + at));
    return vaddq_u8(vld1q_u8(terms.first + at), correction);
  }

  static ECORE_INLINE void add_words(Terms terms, size_t at, uint8x16_t residuals, uint8_t* out) {
    const auto load = [at](const uint8_t* term) {
      return vreinterpretq_u16_u8(vld1q_u8(term + at));
    };
    const uint16x8_t sum = vaddq_u16(vaddq_u16(load(terms.first), vreinterpretq_u16_u8(residuals)),
                                     vsubq_u16(load(terms.second), load(terms.third)));
    vst1q_u8(out + at, vreinterpretq_u8_u16(sum));
  }
};

}  // namespace ecore::replay::residuals
#endif
