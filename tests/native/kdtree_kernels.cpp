// Checks one level's KD-tree kernels against plain 64-bit arithmetic, as it does the portable ones,
// and then whole searches against a scan. cross.sh runs it for the levels that a CPU may lack.
#include "base/runtime.hpp"

#ifdef EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef ECORE_TARGET_AVX512
#define ECORE_TARGET_AVX512 ECORE_TARGET_AVX2
#endif

#include "kdtree_check.hpp"

namespace {

using namespace ecore;
using namespace ecore::knn;
using namespace ecore::knn::kdtree;
using check::require;

// Many points lie in the corners of their cube, where the kernels come closest to overflowing.
std::vector<float> point_within(Random& random, const Shape& shape, float reach) {
  std::vector<float> point(shape.stride);
  const uint64_t style = random.below(4);
  for (size_t axis = 0; axis < shape.dim; ++axis) {
    const double x[] = {1, -1, axis < 2 ? 1.0 : 0.0, 2 * random.uniform() - 1};
    point[axis] = static_cast<float>(reach * x[style]);
  }
  return point;
}

void check_one_stage(Random& random, const Kernels& kernels) {
  const Shape shape(kMaxLeafKeys, 4 * (1 + random.below(4)));
  const size_t rows = shape.rows(0);
  const std::vector<float> origin(shape.stride);
  const float key_reach = random.below(2) ? 90 : 300;

  std::vector<RoundedKey> keys;
  std::vector<uint8_t> bytes(kMaxLeafKeys / kBlockKeys * block_bytes(rows));
  bool outliers = false;
  for (size_t i = 0; i < kMaxLeafKeys; ++i) {
    keys.push_back(round_key(point_within(random, shape, key_reach).data(), origin.data(), 1));
    outliers |= keys[i].outlying;
    uint8_t* column = &bytes[i / kBlockKeys * block_bytes(rows) + i % kBlockKeys * 2];
    std::memcpy(column, &keys[i].norm, 2);
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(column + (1 + row) * kRowBytes, keys[i].bytes + 2 * row, 2);
    }
  }
  RoundedQuery rounded;
  const auto query_reach = static_cast<float>(std::pow(10, 5 * random.uniform() - 1));
  rounded.round(shape, 0, point_within(random, shape, query_reach).data(), origin.data(), 1,
                outliers);
  const QueryCodes query = rounded.codes(0);

  std::vector<int64_t> expected;
  for (const RoundedKey& key : keys) {
    int64_t dot = 0;
    for (size_t axis = 0; axis < shape.dim; ++axis) {
      dot += (key.bytes[axis] - kCodeBias) * query.code(axis);
    }
    expected.push_back(2 * (16 * key.norm - query.step * dot));  // The stage is added twice.
  }

  const uint8_t* chunks[] = {bytes.data(), bytes.data() + bytes.size() / 2};
  std::vector<int32_t> sums(kMaxLeafKeys);
  const BlockSet blocks = random.next() | random.next();
  const Stage stage{chunks, 5, 0, rows, blocks, sums.data(), sums.data()};
  const auto limit = static_cast<int32_t>(expected[random.below(kMaxLeafKeys)] - random.below(2));
  kernels.add_stage(stage, query, blocks, limit);
  const BlockSet alive = kernels.add_stage(stage, query, blocks, limit);
  KeySet marked[kMaxLeafKeys / kBlockKeys] = {};
  size_t count = kernels.select(sums.data(), blocks, limit, marked);
  for (size_t i = 0; i < kMaxLeafKeys; ++i) {
    const size_t block = i / kBlockKeys;
    const bool near = (blocks >> block & 1) && expected[i] <= limit;
    require((marked[block] >> i % kBlockKeys & 1) == near,
            "select marks the keys within the limit");
    require((alive >> block & 1) == (marked[block] != 0), "add_stage returns the live blocks");
    count -= near;
  }
  require(count == 0, "select counts what it marks");
}

void check_product(Random& random, const Kernels& kernels) {
  constexpr size_t kKeys = 2 * kProductKeys;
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

void check_searches(Random& random) {
  using check::Kind;
  for (const Kind kind : {Kind::even, Kind::correlated, Kind::lattice, Kind::outliers}) {
    for (const size_t dim : {1, 7, 12, 41, 100}) {
      constexpr size_t kSize = 2200;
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
    check_one_stage(random, kernels());
    check_one_stage(random, portable::kKernels);
#ifdef ECORE_X86
    if (use_avx2()) check_one_stage(random, avx2::kKernels);
#endif
  }
  for (int i = 0; i < 20; ++i) {
    check_product(random, kernels());
    check_product(random, portable::kKernels);
  }
  check_searches(random);
  std::puts("the kernels agree with plain arithmetic, and searches with a scan");
}
