// The kernels in plain C++. They define the results that the vector kernels are tested against.
#pragma once

#include <cstring>

#include "base/runtime.hpp"
#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/layout.hpp"

namespace ecore::knn::kdtree::portable {

inline BlockSet add_stage(const Stage& given, const QueryCodes& query, BlockSet blocks,
                          int32_t limit) {
  Stage stage = given;
  // Shaped so that compilers can work on 16-bit lanes, one for each key.
  int16_t even[kStageAxes / 2], odd[kStageAxes / 2];
  for (size_t row = 0; row < stage.rows; ++row) {
    even[row] = query.code(2 * row);
    odd[row] = query.code(2 * row + 1);
  }
  BlockSet alive = 0;
  for (; blocks; blocks &= blocks - 1) {
    stage.prefetch_next();
    const size_t block = lowest_bit(blocks);
    int16_t norms[kBlockKeys], dots[kBlockKeys];
    std::memcpy(norms, stage.block(block), kRowBytes);
    std::fill_n(dots, kBlockKeys, query.bias);
    for (size_t row = 0; row < stage.rows; ++row) {
      const uint8_t* bytes = stage.block(block) + (1 + row) * kRowBytes;
#pragma GCC unroll 1
      for (size_t key = 0; key < kBlockKeys; ++key) {
        dots[key] = static_cast<int16_t>(dots[key] + bytes[2 * key] * even[row] +
                                         bytes[2 * key + 1] * odd[row]);
      }
    }
    int32_t sums[kBlockKeys];
    uint32_t near = 0;
#pragma GCC unroll 1
    for (size_t key = 0; key < kBlockKeys; ++key) {
      const auto before = static_cast<uint32_t>(stage.before[block * kBlockKeys + key]);
      const auto added = static_cast<uint32_t>(16 * norms[key] - query.step * dots[key]);
      sums[key] = static_cast<int32_t>(before + added);
      near |= sums[key] <= limit;
    }
    std::memcpy(stage.sums + block * kBlockKeys, sums, sizeof sums);
    alive |= BlockSet{near} << block;
  }
  return alive;
}

inline size_t select(const int32_t* sums, BlockSet blocks, int32_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    uint32_t set = 0;
    for (size_t key = 0; key < kBlockKeys; ++key) {
      const uint32_t near = sums[block * kBlockKeys + key] <= limit;
      set |= near << key;
      count += near;
    }
    keys[block] = static_cast<KeySet>(set);
  }
  return count;
}

inline float rough_distance(const float* a, const float* b, size_t size) {
  Float4 sums[4] = {};
  for (size_t first = 0; first < size; first += 16) {
    for (size_t i = 0; i < 4; ++i) {
      const Float4 difference = load4(a + first + 4 * i) - load4(b + first + 4 * i);
      sums[i] += difference * difference;
    }
  }
  return sum4((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void combine(const double* weights, const double* matrix, size_t rows, size_t columns,
                    double* out) {
  using Double2 = double __attribute__((vector_size(16)));
  for (size_t first = 0; first < columns; first += 16) {
    Double2 sums[8];
    std::memcpy(sums, out + first, sizeof sums);
    for (size_t row = 0; row < rows; ++row) {
      const double* entries = matrix + row * columns + first;
      for (size_t i = 0; i < 8; ++i) {
        sums[i] += Double2{entries[2 * i], entries[2 * i + 1]} * weights[row];
      }
    }
    std::memcpy(out + first, sums, sizeof sums);
  }
}

ECORE_INLINE void round_finely(const float* key, const float* centre, float scale, size_t size,
                               int16_t* codes) {
  constexpr float kNoFraction = 0x1.8p23f;
  for (size_t i = 0; i < size; ++i) {
    const float code = ((key[i] - centre[i]) * scale + kNoFraction) - kNoFraction;
    codes[i] = static_cast<int16_t>(static_cast<int32_t>(code));
  }
}

inline void multiply(const int16_t* keys, size_t count, const PanelRow* panel, size_t pairs,
                     int32_t* dots) {
  // Compilers vectorise a dot product of plain rows, so the panel is unpacked piece by piece.
  constexpr size_t kPiece = 128;
  int16_t rows[kPanelQueries][2 * kPiece];
  std::fill_n(dots, count * kPanelQueries, 0);
  for (size_t first = 0; first < pairs; first += kPiece) {
    const size_t size = 2 * std::min(pairs - first, kPiece);
    for (size_t i = 0; i < size; i += 2) {
      for (size_t lane = 0; lane < kPanelQueries; ++lane) {
        std::copy_n(panel[first + i / 2].codes[lane], 2, &rows[lane][i]);
      }
    }
    for (size_t key = 0; key < count; ++key) {
      const int16_t* codes = keys + 2 * (key * pairs + first);
      for (size_t lane = 0; lane < kPanelQueries; lane += 8) {
        int32_t sums[8] = {};
        for (size_t i = 0; i < size; ++i) {
          for (size_t j = 0; j < 8; ++j) sums[j] += codes[i] * rows[lane + j][i];
        }
        for (size_t j = 0; j < 8; ++j) dots[key * kPanelQueries + lane + j] += sums[j];
      }
    }
  }
}

inline constexpr Kernels kKernels{add_stage, select,       rough_distance,
                                  combine,   round_finely, multiply};

}  // namespace ecore::knn::kdtree::portable
