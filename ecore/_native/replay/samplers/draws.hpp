// Random draws of indices: uniform, or in proportion to the leaves of a sum tree.
//
// Complexity: O(1) or O(log n) a draw. Distinct draws never hang, however skewed the masses.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "trees/segment_tree.hpp"

namespace ecore::replay {

using trees::SumTree;

enum class Draw { independent, stratified, distinct };

// Batches are worked through in blocks of this many, which need no memory but the stack's.
inline constexpr size_t kDrawBlock = 256;

// A set of indices, by open addressing.
class SeenSet {
 public:
  // Empties it, with room for `most`. That takes memory only if it never had so much room.
  void reset(size_t most) {
    const int bits = bits_for(4 * std::max<size_t>(most, 1));
    cells_.assign(size_t{1} << bits, -1);
    bits_ = bits;
  }

  bool contains(int64_t index) const { return cells_[cell_of(index)] == index; }

  // False if it was there already.
  bool insert(int64_t index) {
    return std::exchange(cells_[cell_of(index)], static_cast<int32_t>(index)) == -1;
  }

 private:
  // The cell that holds it, or else the empty one where it belongs.
  size_t cell_of(int64_t index) const {
    size_t cell = static_cast<uint64_t>(index) * 0x9e3779b97f4a7c15 >> (64 - bits_);
    while (cells_[cell] != -1 && cells_[cell] != index) cell = (cell + 1) & (cells_.size() - 1);
    return cell;
  }

  int bits_ = 0;
  std::vector<int32_t> cells_;
};

// Draws from [0, n). Distinct draws need count <= n.
inline void draw_uniform(Random& random, size_t n, Draw how, int64_t* out, size_t count) {
  if (how != Draw::distinct) {
    Random local = random;  // `out` cannot alias this copy, so it stays in registers.
    for (size_t i = 0; i < count; ++i) out[i] = local.below(n);
    random = local;
  } else if (count <= n / 2) {
    SeenSet seen;
    seen.reset(count);
    for (size_t i = 0; i < count; i += seen.insert(out[i])) out[i] = random.below(n);
  } else {
    std::vector<uint32_t> deck(n);
    std::iota(deck.begin(), deck.end(), 0);
    for (size_t i = 0; i < count; ++i) {
      std::swap(deck[i], deck[i + random.below(n - i)]);
      out[i] = deck[i];
    }
  }
}

// Puts draws in a random order, so that any slice of them is as fair as the whole.
inline void shuffle(Random& random, int64_t* out, size_t count) {
  Random local = random;
  for (size_t i = count; i > 1; --i) std::swap(out[i - 1], out[local.below(i)]);
  random = local;
}

// Independent or stratified draws. Needs a positive total.
inline void draw_by_mass(Random& random, const SumTree& tree, Draw how, int64_t* out,
                         size_t count) {
  const bool stratified = how == Draw::stratified;
  const double slice = stratified ? tree.root() / count : tree.root();
  double masses[kDrawBlock];
  Random local = random;
  for (size_t first = 0; first < count; first += kDrawBlock) {
    const size_t block = std::min(kDrawBlock, count - first);
    for (size_t i = 0; i < block; ++i) {
      const double start = stratified ? static_cast<int64_t>(first + i) : 0;
      masses[i] = (start + local.uniform()) * slice;
    }
    tree.find(masses, out + first, block);
  }
  random = local;
  if (stratified) shuffle(random, out, count);
}

// The working memory of draw_distinct(). One that has served a count serves it again without
// failing.
struct DistinctScratch {
  SeenSet seen;
  std::vector<double> hidden;

  void reset(size_t count) {
    seen.reset(count);
    hidden.clear();
    hidden.reserve(count);
  }
};

// Draws one leaf after another in proportion to the masses not yet drawn, and returns how many
// there were, up to `count`. Repeats are rejected; when they become common, the drawn leaves are
// hidden. Putting them back restores every bit of the tree.
inline size_t draw_distinct(Random& random, SumTree& tree, int64_t* out, size_t count,
                            DistinctScratch& scratch) {
  scratch.reset(count);
  auto& [seen, hidden] = scratch;
  size_t found = 0;
  while (found < count && tree.root() > 0) {
    const size_t first = found, tried = std::min(kDrawBlock, count - found);
    draw_by_mass(random, tree, Draw::independent, out + first, tried);
    for (size_t i = first; i < first + tried; ++i) {
      if (seen.insert(out[i])) out[found++] = out[i];
    }
    if (2 * (found - first) > tried) continue;
    for (size_t i = hidden.size(); i < found; ++i) {
      hidden.push_back(tree.get(out[i]));
      tree.set(out[i], 0);
    }
  }
  tree.set(out, hidden.data(), hidden.size());
  return found;
}

}  // namespace ecore::replay
