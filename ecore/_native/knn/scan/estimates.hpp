// Compares a query's byte codes with those of many keys. Every SIMD level reads the same codes.
//
// Layout: a block holds 64 keys as a run of Quads. A Quad has four axes of each key, a byte each,
// so one vector multiplies many keys by four of a query's bytes, and no sum crosses lanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "base/runtime.hpp"
#include "knn/kdtree/lanes.hpp"

#if defined(ECORE_X86)
#include <immintrin.h>
#elif defined(ECORE_NEON)
#include <arm_neon.h>
#endif

namespace ecore::knn::scan {

inline constexpr size_t kBlockKeys = 64, kQuadAxes = 4;

struct alignas(kCacheLine) Quad {
  int8_t codes[kBlockKeys * kQuadAxes];  // From -127 to 127.
};

// A key's codes times its scale make a vector of this squared norm. An empty slot's is infinite.
struct alignas(kCacheLine) Sizes {
  float scales[kBlockKeys], norms[kBlockKeys];
};

struct Blocks {
  const Quad* quads;
  const Sizes* sizes;
  size_t count, quads_each;
};

// One key or query, as a scale times whole numbers.
struct Coded {
  const int8_t* codes;
  int32_t code_sum;
  float scale, norm;  // The squared norm of what the codes stand for.
  float error;        // The squared distance from that to the vector itself.

  int32_t quad(size_t index) const {
    int32_t four;
    std::memcpy(&four, codes + index * kQuadAxes, sizeof four);
    return four;
  }
};

ECORE_INLINE void estimate_from(const int32_t* __restrict dots, const Sizes& sizes,
                                const Coded& query, float* __restrict estimates) {
  const float norm = query.norm, twice = 2 * query.scale;
  for (size_t i = 0; i < kBlockKeys; ++i)
    estimates[i] = (sizes.norms[i] + norm) - sizes.scales[i] * static_cast<float>(dots[i]) * twice;
}

// Widens the two halves of each lane, which have this many bits, with their signs.
template <int Bits, class Lanes>
ECORE_INLINE std::pair<Lanes, Lanes> halves_of(Lanes lanes) {
  return {lanes << Bits >> Bits, lanes >> Bits};
}

inline void estimate_portable(Blocks blocks, Coded query, float* estimates) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using kdtree::Int4;
  for (size_t block = 0; block < blocks.count; ++block) {
    Int4 sums[kBlockKeys / 4] = {};
    for (size_t quad = 0; quad < blocks.quads_each; ++quad, ++blocks.quads) {
      const auto own = halves_of<8>(reinterpret_cast<Shorts>(Int4{} + query.quad(quad)));
      for (size_t i = 0; i < kBlockKeys / 4; ++i) {
        Shorts codes;
        std::memcpy(&codes, blocks.quads->codes + i * sizeof codes, sizeof codes);
        const auto keys = halves_of<8>(codes);
        const Shorts products = keys.first * own.first + keys.second * own.second;
        const auto pairs = halves_of<16>(reinterpret_cast<Int4>(products));
        sums[i] += pairs.first + pairs.second;
      }
    }
    int32_t dots[kBlockKeys];
    std::memcpy(dots, sums, sizeof dots);
    estimate_from(dots, blocks.sizes[block], query, estimates + block * kBlockKeys);
  }
}

#if defined(ECORE_X86)
// The multiplication takes one side unsigned, so the query's signs move over to the keys.
ECORE_TARGET_AVX2 inline void estimate_avx2(Blocks blocks, Coded query, float* estimates) {
  using Ints = int32_t __attribute__((vector_size(32)));
  for (size_t block = 0; block < blocks.count; ++block) {
    Ints sums[8] = {};
    size_t quad = 0;
    do {
      const __m256i signs = _mm256_set1_epi32(query.quad(quad)), sizes = _mm256_abs_epi8(signs);
      const auto* codes = reinterpret_cast<const __m256i*>(blocks.quads++);
      for (size_t i = 0; i < 8; ++i) {
        const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(codes[i], signs));
        sums[i] += reinterpret_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      }
    } while (++quad < blocks.quads_each);
    alignas(kCacheLine) int32_t dots[kBlockKeys];
    for (size_t i = 0; i < 8; ++i) reinterpret_cast<Ints*>(dots)[i] = sums[i];
    estimate_from(dots, blocks.sizes[block], query, estimates + block * kBlockKeys);
  }
}

// Here the keys' codes are raised by 128 to be unsigned, which the sums' start makes up for.
ECORE_TARGET_AVX512 inline void estimate_avx512(Blocks blocks, Coded query, float* estimates) {
  using Ints = int32_t __attribute__((vector_size(64)));
  const Ints start = Ints{} - 128 * query.code_sum;
  for (size_t block = 0; block < blocks.count; ++block) {
    Ints sums[4] = {start, start, start, start};
    size_t quad = 0;
    do {
      const __m512i four = _mm512_set1_epi32(query.quad(quad));
      const auto* codes = reinterpret_cast<const __m512i*>(blocks.quads++);
      for (size_t i = 0; i < 4; ++i) {
        sums[i] = reinterpret_cast<Ints>(_mm512_dpbusd_epi32(
            reinterpret_cast<__m512i>(sums[i]), codes[i] ^ _mm512_set1_epi8(-128), four));
      }
    } while (++quad < blocks.quads_each);
    alignas(kCacheLine) int32_t dots[kBlockKeys];
    for (size_t i = 0; i < 4; ++i) reinterpret_cast<Ints*>(dots)[i] = sums[i];
    estimate_from(dots, blocks.sizes[block], query, estimates + block * kBlockKeys);
  }
}

ECORE_TARGET_AVX512 inline void mark_avx512(const float* estimates, size_t blocks, float limit,
                                            uint64_t* marks) {
  for (size_t block = 0; block < blocks; ++block) {
    uint64_t near = 0;
    for (size_t i = 0; i < kBlockKeys; i += 16, estimates += 16) {
      const __m512 some = _mm512_loadu_ps(estimates);
      near |= uint64_t{_mm512_cmp_ps_mask(some, _mm512_set1_ps(limit), _CMP_NGT_UQ)} << i;
    }
    marks[block] = near;
  }
}
#elif defined(ECORE_NEON)
inline void estimate_neon(Blocks blocks, Coded query, float* estimates) {
  for (size_t block = 0; block < blocks.count; ++block, blocks.quads += blocks.quads_each) {
    int32_t dots[kBlockKeys];
    for (size_t first = 0; first < kBlockKeys; first += 32) {
      int32x4_t sums[16] = {};  // Two lanes for each key.
      for (size_t quad = 0; quad < blocks.quads_each; ++quad) {
        const int8x8_t four = vreinterpret_s8_s32(vdup_n_s32(query.quad(quad)));
        const int8_t* codes = blocks.quads[quad].codes + first * kQuadAxes;
        for (size_t i = 0; i < 16; ++i)
          sums[i] = vpadalq_s16(sums[i], vmull_s8(vld1_s8(codes + 8 * i), four));
      }
      for (size_t i = 0; i < 16; i += 2)
        vst1q_s32(dots + first + 2 * i, vpaddq_s32(sums[i], sums[i + 1]));
    }
    estimate_from(dots, blocks.sizes[block], query, estimates + block * kBlockKeys);
  }
}
#endif

// Writes the squared distances between the vectors that the query's and the keys' codes stand for.
inline void estimate(const Blocks& blocks, const Coded& query, float* estimates) {
#if defined(ECORE_X86)
  if (simd_level() == Simd::avx512) return estimate_avx512(blocks, query, estimates);
  if (simd_level() == Simd::avx2) return estimate_avx2(blocks, query, estimates);
#elif defined(ECORE_NEON)
  if (simd_level() == Simd::neon) return estimate_neon(blocks, query, estimates);
#endif
  estimate_portable(blocks, query, estimates);
}

// Writes a word for each block, with a bit for each estimate that is not above the limit.
inline void mark_within(const float* estimates, size_t blocks, float limit, uint64_t* marks) {
#ifdef ECORE_X86
  if (simd_level() == Simd::avx512) return mark_avx512(estimates, blocks, limit, marks);
#endif
  for (size_t block = 0; block < blocks; ++block, estimates += kBlockKeys) {
    marks[block] = kdtree::lanes_within(estimates, limit) |
                   uint64_t{kdtree::lanes_within(estimates + kdtree::kLanes, limit)} << 32;
  }
}

}  // namespace ecore::knn::scan
