// The kernels in plain C++. They define the results that the vector kernels are tested against.
#pragma once

#include <cstring>

#include "base/runtime.hpp"
#include "knn/kdtree/float4.hpp"
#include "knn/kdtree/layout.hpp"

namespace ecore::knn::kdtree::portable {

// Makes Kernels::estimate from a function for one sheet, which may prefetch the next.
template <uint64_t (*OneSheet)(SignSheet, SignSheet, const SignLookup&, float, float*)>
void sheet_by_sheet(uint8_t* const* sheets, size_t count, const SignLookup& lookup, float limit,
                    float* estimates, uint64_t* near) {
  for (size_t i = 0; i < count; ++i) {
    const SignSheet next{sheets[std::min(i + 1, count - 1)]};
    near[i] = OneSheet({sheets[i]}, next, lookup, limit, estimates + i * kSheetKeys);
  }
}

// Turns the keys' sums into estimates, as Kernels::estimate does.
ECORE_INLINE uint64_t estimate_from(const uint16_t* sums, SignSheet sheet, const SignLookup& lookup,
                                    float limit, float* estimates) {
  uint64_t far = 0;
  for (size_t key = 0; key < kSheetKeys; key += 4) {
    const int32_t four[4] = {sums[key], sums[key + 1], sums[key + 2], sums[key + 3]};
    const Float4 along = convert4(four) * lookup.unit + lookup.shift;
    const Float4 estimate =
        (load4(sheet.bases() + key) + lookup.squared) - load4(sheet.slopes() + key) * along;
    store4(estimates + key, estimate);
    far |= uint64_t{bits4(estimate > limit)} << key;
  }
  return ~far;
}

inline uint64_t estimate(SignSheet sheet, SignSheet, const SignLookup& lookup, float limit,
                         float* estimates) {
  uint16_t sums[kSheetKeys] = {};
  for (size_t row = 0; row < lookup.rows; ++row) {
    const uint8_t* tables = lookup.tables + 2 * kCells * row;
    for (size_t key = 0; key < kSheetKeys; ++key) {
      const uint8_t signs = sheet.column(key)[row * kSheetKeys];
      sums[key] += tables[signs & 15] + tables[kCells + (signs >> 4)];
    }
  }
  return estimate_from(sums, sheet, lookup, limit, estimates);
}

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
// Weights are rounded down, which only shrinks distances.
ECORE_INLINE float place_span(const float* point, const StageGrid* grid, size_t axes, float factor,
                              SpanQuery& query) {
  const size_t stages = axes / kStageAxes;
  Float4 widths{};
  for (size_t stage = 0; stage < stages; ++stage) {
    const float* step = grid[stage].step;
    widths = max4(
        widths, max4(max4(load4(step), load4(step + 4)), max4(load4(step + 8), load4(step + 12))));
  }
  const float widest = largest4(widths), to_weight = kLargestWeight / widest;
  Float4 squares{};
  for (size_t stage = 0; stage < stages; ++stage) {
    const size_t first = stage * kStageAxes;
    int32_t weights[kStageAxes], places[kStageAxes];
    for (size_t i = 0; i < kStageAxes; i += 4) {
      const Float4 step = load4(grid[stage].step + i);
      const Float4 offset = load4(point + first + i) - load4(grid[stage].origin + i);
      const Float4 code =
          clamp4(offset / step * kFineCellsInStep, kMiddleFineCode) + kMiddleFineCode;
      const Int4 whole = truncate4(step * to_weight);
      const Float4 weight = __builtin_convertvector(whole, Float4);
      const Int4 place = truncate4(code * weight / 256);
      std::memcpy(weights + i, &whole, sizeof whole);
      std::memcpy(places + i, &place, sizeof place);
      squares += weight * weight;
    }
    for (size_t i = 0; i < kStageAxes; ++i) {
      query.weight[first + i] = static_cast<uint16_t>(weights[i]);
      query.place[first + i] = static_cast<int16_t>(places[i]);
    }
  }
  const float unit = widest * factor * (256 / kFineCellsInStep / kLargestWeight);
  query.squared_unit = unit * unit;
  // A key is within its cell, and rounding both it and the place down moves an offset by under 1.
  const float error = kFineCellRadius * std::sqrt(sum4(squares)) / 256 +
                      1.01f * std::sqrt(static_cast<float>(axes));
  return error * error * query.squared_unit;
}

inline size_t add_span(const Span& span, const SpanQuery& query, Candidate* candidates,
                       size_t count, float limit) {
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    if (i + kCandidatesAhead < count) span.fetch(candidates[i + kCandidatesAhead].key);
    Candidate candidate = candidates[i];
    const uint8_t* codes = span.codes(candidate.key);
    uint64_t sum = 0;
    for (size_t first = 0; first < span.axes; first += kStageAxes) {
      int32_t part = 0;
#pragma GCC unroll 1
      for (size_t at = first; at < first + kStageAxes; ++at) {
        const auto offset =
            static_cast<int16_t>((codes[at] * query.weight[at] >> 8) - query.place[at]);
        part += offset * offset;
      }
      sum += static_cast<uint32_t>(part);
    }
    candidate.sum += static_cast<float>(sum) * query.squared_unit;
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

inline void combine_several(const double* weights, size_t pitch, const double* matrix, size_t rows,
                            size_t columns, double* out) {
  for (size_t i = 0; i < kCombinedAtOnce; ++i)
    combine(weights + i * pitch, matrix, rows, columns, out + i * columns);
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

inline size_t screen(const Rounded* keys, const int32_t* dots, size_t count, const Panel& panel,
                     const Lanes& limit, uint8_t* near) {
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i, dots += kPanelQueries) {
    Lanes lower;
    for (size_t v = 0; v < kPanelQueries / 4; ++v)
      store4(lower.values + 4 * v, panel.lower(keys[i], dots, v));
    if (lower.at_most(limit) & panel.used) near[kept++] = static_cast<uint8_t>(i);
  }
  return kept;
}

inline constexpr Kernels kKernels{sheet_by_sheet<estimate>,
                                  tabulate,
                                  add_stage,
                                  select,
                                  list,
                                  place_span,
                                  add_span,
                                  rough_distance,
                                  combine,
                                  combine_several,
                                  round_finely,
                                  multiply,
                                  screen};

}  // namespace ecore::knn::kdtree::portable
