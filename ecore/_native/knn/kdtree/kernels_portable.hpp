// The kernels in plain C++. They define the results that the vector kernels are tested against.
#pragma once

#include <cstring>

#include "base/runtime.hpp"
#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/layout.hpp"

namespace ecore::knn::kdtree::portable {

inline void tabulate(const StageQuery& query, size_t rows, GapTables& tables) {
  for (size_t axis = 0; axis < rows * kRowAxes; ++axis) {
    const float offset = query.offset[axis], step = query.step[axis];
    for (size_t cell = 0; cell < kCells; ++cell) {
      const float gap = std::max(low_edge(cell) * step - offset, offset - high_edge(cell) * step);
      const auto whole = static_cast<int32_t>(std::clamp(gap, 0.0f, 4095.0f));
      tables.gaps[axis][cell] = static_cast<uint8_t>(whole * whole >> 16);
    }
  }
}

inline KeySet within(const uint8_t* sums, uint8_t limit) {
  KeySet near = 0;
  for (size_t key = 0; key < kBlockKeys; ++key) near |= KeySet{sums[key] <= limit} << key;
  return near;
}

inline Survivors add_stage(const Stage& given, const GapTables& tables, uint8_t limit,
                           ReadAhead& ahead) {
  const Stage stage = given;
  Survivors alive{};
  for (BlockSet left = stage.blocks.set; left; left &= left - 1) {
    ahead.fetch_one();
    const size_t block = lowest_bit(left), first = block * kBlockKeys;
    const uint8_t* codes = stage.blocks.codes(block);
    for (size_t key = 0; key < kBlockKeys; ++key) {
      int even = 0, odd = 0;
      for (size_t row = 0; row < stage.blocks.rows; ++row) {
        even += tables.gaps[2 * row][codes[row * kRowBytes + key] & 15];
        odd += tables.gaps[2 * row + 1][codes[row * kRowBytes + key] >> 4];
      }
      const int added = (std::min(even, 255) + std::min(odd, 255)) >> stage.fineness;
      stage.sums[first + key] =
          static_cast<uint8_t>(std::min(stage.before[first + key] + added, 255));
    }
    const KeySet near = stage.near[block] = within(stage.sums + first, limit);
    alive.blocks |= BlockSet{near != 0} << block;
    alive.keys += count_of(near);
  }
  return alive;
}

inline size_t select(const uint8_t* sums, BlockSet blocks, uint8_t limit, KeySet* keys) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    count += count_of(keys[block] = within(sums + block * kBlockKeys, limit));
  }
  return count;
}

inline size_t list(const KeySet* keys, BlockSet blocks, Candidate* candidates) {
  size_t count = 0;
  for (; blocks; blocks &= blocks - 1) {
    const size_t block = lowest_bit(blocks);
    for (KeySet left = keys[block]; left; left &= left - 1) {
      candidates[count++] = {0, static_cast<uint32_t>(block * kBlockKeys + lowest_bit(left))};
    }
  }
  return count;
}

// Clamping the point to the grid, as the keys beyond it were, only brings it closer to them all.
inline float place_span(const float* point, const StageGrid* grid, size_t axes, float factor,
                        SpanQuery& query) {
  Float4 squares{};
  for (size_t first = 0; first < axes; first += kStageAxes, ++grid) {
    for (size_t i = 0; i < kStageAxes; i += 4) {
      const Float4 step = load4(grid->step + i) * (factor / kFineCellsInStep);
      const Float4 offset = (load4(point + first + i) - load4(grid->origin + i)) * factor;
      const Float4 middle = step * kMiddleFineCode;
      store4(query.step + first + i, step);
      store4(query.place + first + i, min4(max4(offset, -middle), middle) + middle);
      squares += step * step;
    }
  }
  return sum4(squares);
}

inline size_t add_span(const Span& span, const SpanQuery& query, Candidate* candidates,
                       size_t count, float limit) {
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    if (i + kCandidatesAhead < count) span.fetch(candidates[i + kCandidatesAhead].key);
    Candidate candidate = candidates[i];
    const uint8_t* codes = span.codes(candidate.key);
    Float4 sums[4] = {};
    for (size_t first = 0; first < span.axes; first += 16) {
      float cells[16];
      std::copy_n(codes + first, 16, cells);
      for (size_t j = 0; j < 4; ++j) {
        const size_t at = first + 4 * j;
        const Float4 offset =
            load4(cells + 4 * j) * load4(query.step + at) - load4(query.place + at);
        sums[j] += offset * offset;
      }
    }
    candidate.sum += sum4((sums[0] + sums[1]) + (sums[2] + sums[3]));
    candidates[kept] = candidate;
    kept += candidate.sum <= limit;
  }
  return kept;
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

inline constexpr Kernels kKernels{tabulate, add_stage,      select,  list,         place_span,
                                  add_span, rough_distance, combine, round_finely, multiply};

}  // namespace ecore::knn::kdtree::portable
