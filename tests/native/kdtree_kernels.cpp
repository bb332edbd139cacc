// Checks one level's KD-tree kernels against plain arithmetic, as it does the portable ones,
// and then whole searches against a scan. cross.sh runs it for the levels that a CPU may lack.
#include "base/runtime.hpp"

#ifdef EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef ECORE_TARGET_AVX512
#define ECORE_TARGET_AVX512 ECORE_TARGET_AVX2
#ifndef _mm512_mulhi_epu16  // SIMDe 0.7 lacks it.
#define _mm512_mulhi_epu16(a, b)                                                     \
  _mm512_inserti64x4(                                                                \
      _mm512_castsi256_si512(                                                        \
          _mm256_mulhi_epu16(_mm512_castsi512_si256(a), _mm512_castsi512_si256(b))), \
      _mm256_mulhi_epu16(_mm512_extracti64x4_epi64(a, 1), _mm512_extracti64x4_epi64(b, 1)), 1)
#endif
#ifndef _mm512_maskz_cvtps_pd
#define _mm512_maskz_cvtps_pd(all, a) __builtin_convertvector(a, __m512d)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a)                                                               \
  _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(a))), \
                     _mm256_cvtepu16_epi32(_mm256_extracti128_si256(a, 1)), 1)
#endif
#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(a) __builtin_convertvector(reinterpret_cast<__v16si>(a), __m512)
#endif
#endif

#include "kdtree_check.hpp"

namespace {

using namespace ecore;
using namespace ecore::knn;
using namespace ecore::knn::kdtree;
using check::require;

// Many points lie in the corners of their cube, where a product comes closest to overflowing.
std::vector<float> point_within(Random& random, const Shape& shape, float reach) {
  std::vector<float> point(shape.stride);
  const uint64_t style = random.below(4);
  for (size_t axis = 0; axis < shape.dim; ++axis) {
    const double x[] = {1, -1, axis < 2 ? 1.0 : 0.0, 2 * random.uniform() - 1};
    point[axis] = static_cast<float>(reach * x[style]);
  }
  return point;
}

// The squared gap between a point and a coarse cell, in a table's units.
double true_gap(const StageQuery& query, size_t axis, size_t cell) {
  const double offset = query.offset[axis], step = query.step[axis];
  const double low = (static_cast<double>(cell) - 8) * step;
  const double below = cell == 0 ? 0 : low - offset;
  const double above = cell == kCells - 1 ? 0 : offset - low - step;
  const double gap = std::max({below, above, 0.0}) / 256;
  return gap * gap;
}

GapTables check_tables(Random& random, const Kernels& kernels, size_t rows) {
  StageQuery query;
  // Most cases are of the usual size, and some reach the limits.
  const double size =
      random.below(4) ? 100 + 200 * random.uniform() : std::exp2(66 * random.uniform() - 40);
  for (size_t axis = 0; axis < kStageAxes; ++axis) {
    query.step[axis] = static_cast<float>(size * (0.1 + 0.9 * random.uniform()));
    query.offset[axis] =
        static_cast<float>(size * (random.below(8) ? 8 : 32) * (random.uniform() - 0.5));
  }
  GapTables tables{};
  kernels.tabulate(query, rows, tables);
  for (size_t i = 0; i < rows * kRowAxes * kCells; ++i) {
    const double gap = true_gap(query, i / kCells, i % kCells);
    const uint8_t entry = tables.gaps[i / kCells][i % kCells];
    require(entry <= gap, "a table's entry is a lower bound");
    require(size > 4096 || entry > std::min(gap, 255.0) - 1.5, "a table's entry is tight");
  }
  return tables;
}

void check_one_stage(Random& random, const Kernels& kernels) {
  const auto rows = static_cast<unsigned>(2 * (1 + random.below(4)));
  const auto fineness = static_cast<unsigned>(random.below(kMaxFineness + 1));
  const GapTables tables = check_tables(random, kernels, rows);
  std::vector<uint8_t> bytes(kMaxLeafKeys * rows), sums(kMaxLeafKeys), expected;
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random.next());
  for (size_t i = 0; i < kMaxLeafKeys; ++i) {
    int even = 0, odd = 0;
    for (size_t row = 0; row < rows; ++row) {
      const uint8_t byte = bytes[(i / kBlockKeys * rows + row) * kRowBytes + i % kBlockKeys];
      even += tables.gaps[2 * row][byte % 16];
      odd += tables.gaps[2 * row + 1][byte / 16];
    }
    sums[i] = static_cast<uint8_t>(random.next());
    const int added = (std::min(even, 255) + std::min(odd, 255)) >> fineness;
    expected.push_back(static_cast<uint8_t>(std::min(sums[i] + added, 255)));
  }

  const uint8_t* chunks[] = {bytes.data(), bytes.data() + bytes.size() / 2};
  const Blocks blocks{random.next() | random.next(), chunks, 0, 5, rows};
  KeySet near[kMaxLeafBlocks] = {}, selected[kMaxLeafBlocks] = {};
  const Stage stage{blocks, fineness, sums.data(), sums.data(), near};
  const auto limit = static_cast<uint8_t>(random.below(2) ? random.below(256) : random.below(40));
  ReadAhead ahead{blocks, nullptr};
  const Survivors alive = kernels.add_stage(stage, tables, limit, ahead);
  require(ahead.blocks.set == 0, "add_stage fetches one block for each that it reads");
  require(kernels.select(sums.data(), blocks.set, limit, selected) == alive.keys, "select counts");
  std::vector<Candidate> listed(kMaxLeafKeys + 3);
  require(kernels.list(near, blocks.set, listed.data()) == alive.keys, "list counts");
  size_t count = 0;
  for (size_t i = 0; i < kMaxLeafKeys; ++i) {
    const size_t block = i / kBlockKeys;
    const bool read = blocks.set >> block & 1, within = read && expected[i] <= limit;
    require(!read || sums[i] == expected[i], "add_stage adds the gaps");
    require((near[block] >> i % kBlockKeys & 1) == within, "add_stage marks the near keys");
    require(selected[block] == near[block], "select marks the same");
    require((alive.blocks >> block & 1) == (near[block] != 0), "add_stage returns the live blocks");
    require(!within || listed[count++].key == i, "list gives the marked keys in order");
  }
  require(count == alive.keys, "add_stage counts the near keys");
}

// Some keys and queries lie beyond the grid, where both are clamped to it.
void check_fine_codes(Random& random, const Kernels& kernels) {
  const Shape shape(kSheetKeys, 16 * (1 + random.below(random.below(2) ? 4 : 32)));
  std::vector<StageGrid> grid(shape.stages);
  const bool equal_steps = random.below(4) == 0;  // These bring the sums closest to overflowing.
  for (size_t axis = 0; axis < shape.dim; ++axis) {
    grid[axis / kStageAxes].origin[axis % kStageAxes] = static_cast<float>(random.uniform());
    grid[axis / kStageAxes].step[axis % kStageAxes] =
        equal_steps ? 1 : static_cast<float>(0.5 + random.uniform());
  }
  const float reach = random.below(2) ? 6 : 40;
  const std::vector<float> query = point_within(random, shape, reach);
  std::vector<uint8_t> codes;
  std::vector<double> distances;
  std::vector<Candidate> candidates;
  const size_t count = 1 + random.below(kSheetKeys);
  for (uint32_t key = 0; key < count; ++key) {
    const std::vector<float> point = point_within(random, shape, reach);
    for (size_t stage = 0; stage < shape.stages; ++stage) {
      const KeyCodes some = codes_of(&point[stage * kStageAxes], grid[stage]);
      codes.insert(codes.end(), some.fine, some.fine + kStageAxes);
    }
    distances.push_back(std::sqrt(squared_distance(query.data(), point.data(), shape.dim)));
    candidates.push_back({0, key});
  }
  SpanQuery placed;
  const double error =
      std::sqrt(kernels.place_span(query.data(), grid.data(), shape.dim, 2, placed));
  const uint8_t* sheets[] = {codes.data()};
  const Span span{sheets, 0, shape.dim, shape.dim};
  std::vector<Candidate> all = candidates;
  require(kernels.add_span(span, placed, all.data(), count, 1e30f) == count, "add_span counts");
  const float limit = all[random.below(count)].sum;
  const size_t kept = kernels.add_span(span, placed, candidates.data(), count, limit);
  size_t near = 0;
  for (size_t key = 0; key < count; ++key) {
    const double excess = std::sqrt(all[key].sum) - 2 * distances[key];
    require(excess <= error && (reach > 6 || excess >= -1.1 * error),
            "fine codes are within their error");
    require(all[key].sum > limit || candidates[near++].key == key, "add_span keeps the near keys");
  }
  require(near == kept, "add_span counts the near keys");
}

// Whole numbers keep the sums exact.
void check_combining(Random& random, const Kernels& kernels) {
  const size_t rows = 1 + random.below(40), columns = 16 * (1 + random.below(5)), pitch = rows + 3;
  const auto numbers = [&](size_t count) {
    std::vector<double> values(count);
    for (double& value : values) value = static_cast<double>(random.below(19)) - 9;
    return values;
  };
  const std::vector<double> weights = numbers(kCombinedAtOnce * pitch);
  const std::vector<double> matrix = numbers(rows * columns);
  std::vector<double> found = numbers(kCombinedAtOnce * columns), expected = found;
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t row = 0; row < rows; ++row)
      expected[i] += weights[i / columns * pitch + row] * matrix[row * columns + i % columns];
  }
  kernels.combine_several(weights.data(), pitch, matrix.data(), rows, columns, found.data());
  require(found == expected, "combine_several adds the product");
}

void check_encoding(Random& random) {
  StageGrid grid;
  float point[kStageAxes];
  const double reach = random.below(2) ? 16.5 : 40;
  for (size_t axis = 0; axis < kStageAxes; ++axis) {
    grid.origin[axis] = static_cast<float>(random.below(5));
    grid.step[axis] = 2;
    const double steps = std::round(16 * reach * (2 * random.uniform() - 1)) / 16;
    point[axis] = grid.origin[axis] + static_cast<float>(2 * steps);
  }
  KeyCodes key;
  with_vectors([&](auto level) ECORE_VECTORISED { key = codes_of<decltype(level)>(point, grid); });
  bool outlying = false;
  for (size_t axis = 0; axis < kStageAxes; ++axis) {
    const double steps = (point[axis] - grid.origin[axis]) / 2;
    const int coarse = key.coarse[axis / 2] >> axis % 2 * 4 & 15;
    require(coarse == std::clamp(std::floor(steps) + 8, 0.0, 15.0), "a coarse code names its cell");
    require(key.fine[axis] == std::clamp(std::floor(8 * steps) + 128, 0.0, 255.0),
            "a fine code names its cell");
    outlying |= std::abs(steps) > 16;
  }
  require(key.outlying == outlying, "a key beyond the fine cells is outlying");
}

void check_codes(Random& random, const Kernels& kernels) {
  check_combining(random, kernels);
  check_one_stage(random, kernels);
  check_fine_codes(random, kernels);
}

void check_product(Random& random, const Kernels& kernels) {
  constexpr size_t kKeys = 3 * kProductKeys;
  const size_t pairs = 1 + random.below(300), dim = 2 * pairs;
  const Shape shape(1, dim);
  const std::vector<float> centre = point_within(random, shape, 1);
  const float scale = 16000 / std::sqrt(static_cast<float>(dim));
  std::vector<int16_t> codes((kKeys + kPanelQueries) * dim);
  for (size_t row = 0; row < kKeys + kPanelQueries; ++row) {
    const std::vector<float> key = point_within(random, shape, 1);
    kernels.round_finely(key.data(), centre.data(), scale, dim, &codes[row * dim]);
    for (size_t axis = 0; axis < dim; ++axis) {
      require(codes[row * dim + axis] == std::lrint((key[axis] - centre[axis]) * scale),
              "round_finely gives the nearest integers");
    }
  }
  const int16_t* queries = &codes[kKeys * dim];
  std::vector<PanelRow> panel(pairs);
  for (size_t i = 0; i < kPanelQueries * dim; ++i) {
    panel[i % dim / 2].codes[i / dim][i % 2] = queries[i];
  }
  int32_t dots[kKeys * kPanelQueries];
  kernels.multiply(codes.data(), kKeys, panel.data(), pairs, dots);
  for (size_t i = 0; i < kKeys * kPanelQueries; ++i) {
    int64_t dot = 0;
    for (size_t axis = 0; axis < dim; ++axis) {
      dot += codes[i / kPanelQueries * dim + axis] * queries[i % kPanelQueries * dim + axis];
    }
    require(dots[i] == dot, "multiply gives the dot products");
  }
}

// Small whole numbers keep the arithmetic exact, and put some bounds right on a limit.
void check_screen(Random& random, const Kernels& kernels) {
  const auto small = [&](uint64_t end) { return static_cast<float>(random.below(end)); };
  const size_t count = 1 + random.below(256), queries = 1 + random.below(kPanelQueries);
  Panel panel;
  Lanes limit = panel.low;
  for (size_t lane = 0; lane < queries; ++lane) {
    panel.twice_step.values[lane] = small(3);
    panel.low.values[lane] = 10 + small(20);
    panel.used |= 1u << lane;
    limit.values[lane] = small(10);
  }
  std::vector<Rounded> keys;
  std::vector<int32_t> dots;
  std::vector<uint8_t> expected, near(count);
  for (size_t i = 0; i < count; ++i) {
    keys.push_back({small(3), small(20), 0});
    bool within = false;
    for (size_t lane = 0; lane < kPanelQueries; ++lane) {
      dots.push_back(static_cast<int32_t>(random.below(16)) - 8);
      const double twice_dot = panel.twice_step.values[lane] * keys[i].step * dots.back();
      const double lower = panel.low.values[lane] + keys[i].low - twice_dot;
      within |= lane < queries && lower <= limit.values[lane];
    }
    if (within) expected.push_back(static_cast<uint8_t>(i));
  }
  near.resize(kernels.screen(keys.data(), dots.data(), count, panel, limit, near.data()));
  require(near == expected, "screen lists the keys within some query's limit");
}

void check_signs(Random& random, const Kernels& kernels) {
  const size_t rows = 2 * (1 + random.below(50));
  const size_t count = 1 + random.below(5), keys = count * kSheetKeys;
  std::vector<std::vector<float>> storage(count, std::vector<float>((3 + rows / 4) * kSheetKeys));
  std::vector<uint8_t*> sheets;
  for (auto& one : storage) sheets.push_back(reinterpret_cast<uint8_t*>(one.data()));
  std::vector<uint8_t> tables(2 * rows * kCells);
  // Some tables are all at the largest entry, where sums come closest to overflowing.
  const uint64_t spread = random.below(4) ? kMaxSignEntry + 1 : 1;
  for (uint8_t& entry : tables) entry = static_cast<uint8_t>(kMaxSignEntry - random.below(spread));
  const SignLookup lookup{tables.data(), rows, 5, 0.5f, -7};
  std::vector<float> expected(keys), found(keys);
  for (size_t i = 0; i < keys; ++i) {
    const SignSheet sheet{sheets[i / kSheetKeys]};
    const size_t key = i % kSheetKeys;
    int sum = 0;
    for (size_t row = 0; row < rows; ++row) {
      const uint8_t signs = sheet.column(key)[row * kSheetKeys] =
          static_cast<uint8_t>(random.next());
      sum += tables[2 * row * kCells + signs % 16] + tables[(2 * row + 1) * kCells + signs / 16];
    }
    sheet.bases()[key] = static_cast<float>(random.below(100));
    sheet.slopes()[key] = static_cast<float>(random.below(4));
    expected[i] = 5 + sheet.bases()[key] - sheet.slopes()[key] * (static_cast<float>(sum) / 2 - 7);
  }
  std::vector<uint64_t> near(count);
  kernels.estimate(sheets.data(), count, lookup, expected[0], found.data(), near.data());
  for (size_t key = 0; key < keys; ++key) {
    require(found[key] == expected[key], "sign codes give their estimates");
    require((near[key / kSheetKeys] >> key % kSheetKeys & 1) == (expected[key] <= expected[0]),
            "estimate marks the near keys");
  }
}

void check_searches(Random& random) {
  using check::Kind;
  for (const Kind kind : {Kind::even, Kind::correlated, Kind::lattice, Kind::outliers}) {
    for (const size_t dim : {1, 7, 12, 41, 100}) {
      constexpr size_t kSize = 4400;
      check::Twins twins(kSize, dim);
      twins.set(0, check::draw(random, kind, kSize, dim));
      for (size_t i = 0; i < kSize / 4; ++i) twins.remove(random.below(kSize));
      require(twins.agree(check::draw(random, kind, 8, dim), 11), "search");
      require(twins.agree(check::draw(random, Kind::correlated, 4, dim), 3), "distant search");
      require(twins.agree(check::draw(random, kind, 37, dim), 1), "search for the closest");
    }
    check::Twins few(101, 5);
    few.set(0, check::draw(random, kind, 101, 5));
    require(few.agree(check::draw(random, kind, 21, 5), 1), "search for the closest of a few");
    check::Twins scanned(500, 51);
    scanned.set(0, check::draw(random, kind, 500, 51));
    require(scanned.agree(check::draw(random, kind, 3, 51), 11), "search by a scan");
    check::Twins twins(250, 131);
    twins.set(0, check::draw(random, kind, 250, 131));
    require(twins.agree(check::draw(random, kind, 37, 131), 11), "search by a product");
  }
}

}  // namespace

int main() {
#if defined(EMULATE_AVX512)
  runtime().simd = Simd::avx512;
  require(&kernels() == &avx512::kKernels, "the AVX-512 kernels are in use");
#elif defined(ECORE_NEON)
  require(&kernels() == &neon::kKernels, "the NEON kernels are in use");
#endif
  Random random;
  for (int i = 0; i < 400; ++i) {
    check_encoding(random);
    check_signs(random, kernels());
    check_signs(random, portable::kKernels);
    check_codes(random, kernels());
    check_codes(random, portable::kKernels);
#ifdef ECORE_X86
    if (use_avx2()) check_signs(random, avx2::kKernels);
    if (use_avx2()) check_codes(random, avx2::kKernels);
#endif
  }
  for (int i = 0; i < 20; ++i) {
    check_product(random, kernels());
    check_product(random, portable::kKernels);
    check_screen(random, kernels());
    check_screen(random, portable::kKernels);
  }
  check_searches(random);
  std::puts("the kernels agree with plain arithmetic, and searches with a scan");
}
