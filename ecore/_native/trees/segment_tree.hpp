// Sum, min and max trees over float64 leaves.
//
// Layout: eight children to a node, so that one node's children fill one cache line. Level 0
// holds the leaves and the last level the root. Each level grows to cover the highest leaf set.
// Invariant: a node is its children combined from left to right, recomputed at every change, so
// rounding never accumulates and the leaves alone determine every bit of the tree.
// Complexity: O(log n) a leaf. Batches go level by level, which overlaps their cache misses.
// Callers check indices and values.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "base/paged_array.hpp"
#include "base/runtime.hpp"

#ifdef ECORE_X86
#include <immintrin.h>
#endif

namespace ecore::trees {

struct Sum {
  static constexpr double kNeutral = 0;
  static double combine(double a, double b) { return a + b; }
};

struct Min {
  static constexpr double kNeutral = std::numeric_limits<double>::infinity();
  static double combine(double a, double b) { return b < a ? b : a; }
};

struct Max {
  static constexpr double kNeutral = -std::numeric_limits<double>::infinity();
  static double combine(double a, double b) { return b > a ? b : a; }
};

template <class Op>
class SegmentTree {
 public:
  explicit SegmentTree(size_t capacity) : capacity_(capacity) {
    for (size_t nodes = capacity;; nodes = (nodes + kWidth - 1) / kWidth) {
      levels_.emplace_back(round_up(nodes, kWidth));
      if (nodes == 1) break;
    }
    cover(0);
  }

  size_t capacity() const { return capacity_; }
  // Leaves from here on are neutral, and take no memory.
  size_t extent() const { return std::min(levels_[0].size(), capacity_); }
  const double* leaves() const { return levels_[0].data(); }
  double root() const { return levels_.back()[0]; }
  double get(size_t leaf) const { return leaf < extent() ? levels_[0][leaf] : Op::kNeutral; }

  size_t nbytes() const {
    size_t bytes = 0;
    for (const Level& level : levels_) bytes += level.nbytes();
    return bytes;
  }

  void set(size_t leaf, double value) {
    cover(leaf);
    levels_[0][leaf] = value;
    for (size_t level = 1; level < levels_.size(); ++level) recompute(level, leaf >>= kShift);
  }

  // The last duplicate wins.
  void set(const int64_t* leaves, const double* values, size_t count) {
    if (count == 0) return;
    cover(*std::max_element(leaves, leaves + count));
    for (size_t i = 0; i < count; ++i) levels_[0][leaves[i]] = values[i];
    for (size_t level = 1; level < levels_.size(); ++level) {
      const size_t nodes = levels_[level - 1].size() / kWidth;
      if (nodes <= count) {
        for (size_t node = 0; node < nodes; ++node) recompute(level, node);
      } else {
        for (size_t i = 0; i < count; ++i) recompute(level, leaves[i] >> (kShift * level));
      }
    }
  }

  // Sets the consecutive leaves from `first` on, in O(count + log n).
  void assign(size_t first, const double* values, size_t count) {
    if (count == 0) return;
    size_t last = first + count - 1;
    cover(last);
    std::copy_n(values, count, &levels_[0][first]);
    for (size_t level = 1; level < levels_.size(); ++level) {
      first >>= kShift;
      last >>= kShift;
      for (size_t node = first; node <= last; ++node) recompute(level, node);
    }
  }

  // Combines the leaves in [begin, end).
  double reduce(size_t begin, size_t end) const {
    end = std::min(end, extent());
    if (begin == 0 && end == extent()) return root();
    double left = Op::kNeutral, right = Op::kNeutral;
    for (size_t level = 0; begin < end; ++level, begin >>= kShift, end >>= kShift) {
      while (begin < end && begin % kWidth) left = Op::combine(left, levels_[level][begin++]);
      while (begin < end && end % kWidth) right = Op::combine(levels_[level][--end], right);
    }
    return Op::combine(left, right);
  }

  void clear() {
    for (Level& level : levels_) {
      level.clear(kWidth);
      std::fill(level.begin(), level.end(), Op::kNeutral);
    }
  }

  // After this, setting the leaves below `count` cannot fail.
  void reserve(size_t count) {
    if (count > 0) cover(count - 1);
  }

 protected:
  using Level = PagedArray<double>;
  static constexpr size_t kShift = 3;
  static constexpr size_t kWidth = 1 << kShift;

  std::vector<Level> levels_;

 private:
  void cover(size_t leaf) {
    if (leaf < levels_[0].size()) return;
    for (size_t level = 0; level < levels_.size(); ++level) {
      levels_[level].reserve(round_up((leaf >> (kShift * level)) + 1, kWidth));
    }
    for (Level& level : levels_) {
      const size_t old_size = level.size();
      if (leaf < old_size) return;
      level.grow(round_up(leaf + 1, kWidth));
      if (Op::kNeutral != 0) std::fill(level.begin() + old_size, level.end(), Op::kNeutral);
      leaf >>= kShift;
    }
  }

  void recompute(size_t level, size_t node) {
    const double* children = &levels_[level - 1][node * kWidth];
    double value = children[0];
    for (size_t i = 1; i < kWidth; ++i) value = Op::combine(value, children[i]);
    levels_[level][node] = value;
  }

  size_t capacity_;
};

using MinTree = SegmentTree<Min>;
using MaxTree = SegmentTree<Max>;

// Leaves are finite and not negative.
class SumTree : public SegmentTree<Sum> {
 public:
  using SegmentTree::SegmentTree;

  // False only if setting these values, at whichever leaves, surely keeps the total finite.
  bool may_overflow(const double* values, size_t count) const {
    double ceiling = root();
    for (size_t i = 0; i < count; ++i) ceiling += values[i];
    return ceiling > std::numeric_limits<double>::max() / 2;
  }

  // As set(), but returns false and changes no value if the total would overflow.
  bool try_set(const int64_t* leaves, const double* values, size_t count) {
    std::vector<double> old_values;
    if (may_overflow(values, count)) {
      for (size_t i = 0; i < count; ++i) old_values.push_back(get(leaves[i]));
    }
    set(leaves, values, count);
    if (std::isfinite(root())) return true;
    set(leaves, old_values.data(), count);
    return false;
  }

  // The first leaf whose running sum exceeds `mass`, or else the last leaf with mass. It is never
  // a leaf without mass. Needs root() > 0 and mass >= 0.
  size_t find(double mass) const {
    size_t node = 0;
    for (size_t level = levels_.size() - 1; level-- > 0;) node = descend(level, node, mass);
    return node;
  }

  // find() for a batch. It uses up `masses`.
  void find(double* masses, int64_t* leaves, size_t count) const {
    std::fill_n(leaves, count, 0);
    for (size_t level = levels_.size() - 1; level-- > 0;) {
      if (levels_[level].size() > kCachedNodes) {
        const double* nodes = levels_[level].data();
        for (size_t i = 0; i < count; ++i) load_line(nodes + leaves[i] * kWidth);
      }
      size_t i = 0;
#ifdef ECORE_X86
      if (use_avx2()) i = descend_fours(level, leaves, masses, count);
#endif
      for (; i < count; ++i) leaves[i] = descend(level, leaves[i], masses[i]);
    }
  }

 private:
  // A larger level has probably left the CPU's nearer caches.
  static constexpr size_t kCachedNodes = 1 << 15;

  // Picks among the children of `parent`, which lie on `level`, and takes the mass of those
  // passed over out of `mass`. Counting, rather than branching, keeps the pipeline full.
  size_t descend(size_t level, size_t parent, double& mass) const {
    const double* children = &levels_[level][parent * kWidth];
    double before[kWidth + 1] = {0};
    size_t child = 0;
    for (size_t i = 0; i < kWidth; ++i) {
      before[i + 1] = before[i] + children[i];
      child += before[i + 1] <= mass;
    }
    if (child < kWidth) {
      mass -= before[child];
    } else {
      while (children[--child] == 0) continue;
      mass = std::numeric_limits<double>::infinity();
    }
    return parent * kWidth + child;
  }

#ifdef ECORE_X86
  // descend() with one search in each lane, and the same additions in the same order. Returns how
  // many searches it advanced.
  ECORE_TARGET_AVX2 size_t descend_fours(size_t level, int64_t* nodes, double* masses,
                                         size_t count) const {
    const double* children = levels_[level].data();
    for (size_t i = 0; i + 4 <= count; i += 4) {
      const double *a = children + nodes[i] * kWidth, *b = children + nodes[i + 1] * kWidth;
      const double *c = children + nodes[i + 2] * kWidth, *d = children + nodes[i + 3] * kWidth;
      const __m256d mass = _mm256_loadu_pd(masses + i);
      __m256d sum = _mm256_setzero_pd(), passed = sum, is_passed = sum;
      auto* lanes = reinterpret_cast<__m256i*>(nodes + i);
      __m256i chosen = _mm256_slli_epi64(_mm256_loadu_si256(lanes), kShift);
      for (size_t k = 0; k < kWidth; k += 2) {
        const __m256d ac = _mm256_loadu2_m128d(c + k, a + k);
        const __m256d bd = _mm256_loadu2_m128d(d + k, b + k);
        for (const __m256d child : {_mm256_unpacklo_pd(ac, bd), _mm256_unpackhi_pd(ac, bd)}) {
          sum = _mm256_add_pd(sum, child);
          is_passed = _mm256_cmp_pd(sum, mass, _CMP_LE_OQ);
          passed = _mm256_blendv_pd(passed, sum, is_passed);
          chosen = _mm256_sub_epi64(chosen, _mm256_castpd_si256(is_passed));
        }
      }
      if (_mm256_movemask_pd(is_passed) == 0) {
        _mm256_storeu_pd(masses + i, _mm256_sub_pd(mass, passed));
        _mm256_storeu_si256(lanes, chosen);
      } else {  // Rounding took a search past its last child.
        for (size_t j = i; j < i + 4; ++j) nodes[j] = descend(level, nodes[j], masses[j]);
      }
    }
    return count - count % 4;
  }
#endif
};

}  // namespace ecore::trees
