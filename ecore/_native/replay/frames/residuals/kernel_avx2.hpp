// Decodes one group of pixels with AVX2, as kernel_portable.hpp does, with no branch.
#pragma once

#include "replay/frames/residuals/kernel_portable.hpp"

#ifdef ECORE_X86
#include <immintrin.h>

namespace ecore::replay::residuals {

// How two blocks become 16 signed words, for each pair of widths. A shuffle gives each value the
// two bytes that hold it, one product moves it to their top, and another brings it down again.
struct alignas(32) PairRecipe {
  uint8_t sources[32];
  uint16_t up[16], down[16];
  size_t bytes;
};

inline constexpr auto kPairRecipes = [] {
  std::array<PairRecipe, 1 << 2 * kWidthBits> recipes{};
  for (size_t widths = 0; widths < recipes.size(); ++widths) {
    PairRecipe& recipe = recipes[widths];
    size_t position = 0;
    for (size_t i = 0; i < 2 * kBlock; ++i) {
      const size_t bits = bits_of(widths >> i / kBlock * kWidthBits);
      recipe.sources[2 * i] = position / 8;
      recipe.sources[2 * i + 1] = position / 8 + 1;
      recipe.up[i] = bits ? 1 << (16 - bits - position % 8) : 0;
      recipe.down[i] = 1 << bits;
      position += bits;
    }
    recipe.bytes = position / 8;
  }
  return recipes;
}();

// Byte j of the k-th 16 bytes of interleaved pixels has colour (j + k) % 3. So one shuffle of each
// plane puts all its values at their final j, and blends pick among the three planes.
struct alignas(32) Interleaving {
  uint8_t sources[3][32], thirds[3][32];
};

inline constexpr Interleaving kInterleaving = [] {
  Interleaving tables{};
  for (size_t colour = 0; colour < 3; ++colour) {
    for (size_t j = 0; j < 32; ++j) {
      const size_t k = (colour + 3 - j % 16 % 3) % 3;
      tables.sources[colour][j] = (16 * k + j % 16) / 3;
      tables.thirds[colour][j] = j % 16 % 3 == colour ? 0xFF : 0;
    }
  }
  return tables;
}();

struct Avx2Kernel {
  template <Pixels kPixels, bool kWithBlocks>
  ECORE_TARGET_AVX2 static const uint8_t* decode(Terms terms, uint64_t widths,
                                                 const uint8_t* blocks, uint8_t* out,
                                                 size_t out_pitch) {
    constexpr size_t kPlanes = planes_of(kPixels);
    __m256i parts[kPlanes] = {};
    if constexpr (kWithBlocks && kPixels == kWords) {
      for (__m256i& part : parts) part = unpack_pair(widths, blocks);
      for (__m256i& part : parts) {
        part = _mm256_add_epi16(part, _mm256_slli_epi16(unpack_pair(widths, blocks), 8));
      }
    } else if constexpr (kWithBlocks && kPixels == kBytes) {
      parts[0] = unpack_plane(widths, blocks);
    } else if constexpr (kWithBlocks) {
      parts[1] = unpack_plane(widths, blocks);
      parts[0] = _mm256_add_epi8(parts[1], unpack_plane(widths, blocks));
      parts[2] = _mm256_add_epi8(parts[1], unpack_plane(widths, blocks));
      if constexpr (kPixels == kColoursLast) interleave(parts);
    }
#pragma GCC unroll 3
    for (size_t k = 0; k < kPlanes; ++k) {
      const size_t at = k * (kPixels == kColoursFirst ? terms.pitch : 32);
      const __m256i first = load(terms.first + at), second = load(terms.second + at);
      const __m256i third = load(terms.third + at);
      const __m256i sum =
          kPixels == kWords
              ? _mm256_add_epi16(_mm256_add_epi16(first, parts[k]), _mm256_sub_epi16(second, third))
              : _mm256_add_epi8(_mm256_add_epi8(first, parts[k]), _mm256_sub_epi8(second, third));
      uint8_t* to = out + k * (kPixels == kColoursFirst ? out_pitch : 32);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), sum);
    }
    return blocks;
  }

 private:
  ECORE_TARGET_AVX2 static ECORE_INLINE __m256i load(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }

  // These two advance their arguments past the blocks that they read.
  ECORE_TARGET_AVX2 static ECORE_INLINE __m256i unpack_pair(uint64_t& widths,
                                                            const uint8_t*& blocks) {
    const PairRecipe& recipe = kPairRecipes[widths % kPairRecipes.size()];
    const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(blocks));
    widths >>= 2 * kWidthBits;
    blocks += recipe.bytes;
    const __m256i words =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(packed), load(recipe.sources));
    return _mm256_mulhi_epi16(_mm256_mullo_epi16(words, load(recipe.up)), load(recipe.down));
  }

  ECORE_TARGET_AVX2 static ECORE_INLINE __m256i unpack_plane(uint64_t& widths,
                                                             const uint8_t*& blocks) {
    const __m256i low = unpack_pair(widths, blocks);
    const __m256i high = unpack_pair(widths, blocks);
    return _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), _MM_SHUFFLE(3, 1, 2, 0));
  }

  ECORE_TARGET_AVX2 static ECORE_INLINE void interleave(__m256i* parts) {
    const __m256i red = _mm256_shuffle_epi8(parts[0], load(kInterleaving.sources[0]));
    const __m256i green = _mm256_shuffle_epi8(parts[1], load(kInterleaving.sources[1]));
    const __m256i blue = _mm256_shuffle_epi8(parts[2], load(kInterleaving.sources[2]));
    const __m256i ones = load(kInterleaving.thirds[1]), twos = load(kInterleaving.thirds[2]);
    // The halves of these hold the 16-byte runs 0 and 3, 1 and 4, and 2 and 5.
    const __m256i a = _mm256_blendv_epi8(_mm256_blendv_epi8(red, green, ones), blue, twos);
    const __m256i b = _mm256_blendv_epi8(_mm256_blendv_epi8(green, blue, ones), red, twos);
    const __m256i c = _mm256_blendv_epi8(_mm256_blendv_epi8(blue, red, ones), green, twos);
    parts[0] = _mm256_inserti128_si256(a, _mm256_castsi256_si128(b), 1);
    parts[1] = _mm256_blend_epi32(c, a, 0xF0);
    parts[2] = _mm256_permute2x128_si256(b, c, 0x31);
  }
};

}  // namespace ecore::replay::residuals
#endif
