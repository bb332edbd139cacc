// What the KD-tree's drivers share: keys of several kinds, and a comparison with a plain scan.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "knn/kdtree/index.hpp"

namespace check {

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::exit(1);
}

enum class Kind { even, correlated, lattice, outliers };

inline std::vector<float> draw(ecore::Random& random, Kind kind, size_t count, size_t dim) {
  std::vector<float> keys(count * dim);
  for (size_t row = 0; row < count; ++row) {
    const double shared = kind == Kind::correlated ? 20 * random.uniform() : 0;
    const double scale = kind == Kind::outliers && random.below(50) == 0 ? 1e6 : 1;
    for (size_t axis = 0; axis < dim; ++axis) {
      const double own = kind == Kind::lattice ? random.below(3) : random.uniform() - 0.5;
      keys[row * dim + axis] = static_cast<float>(scale * own + shared * (axis % 3));
    }
  }
  return keys;
}

// The same keys with a KD-tree and without.
class Twins {
 public:
  Twins(size_t capacity, size_t dim) : indexed_(capacity, dim), plain_(capacity, dim) {
    indexed_.attach(new ecore::knn::kdtree::Index(indexed_));
  }

  void set(size_t first_slot, const std::vector<float>& keys) {
    for (ecore::knn::KeyStore* store : {&indexed_, &plain_}) {
      for (size_t row = 0; row < keys.size() / store->dim(); ++row) {
        store->set(first_slot + row, &keys[row * store->dim()]);
      }
      store->flush();
    }
  }

  void remove(size_t slot) {
    indexed_.remove(slot);
    plain_.remove(slot);
  }

  bool agree(const std::vector<float>& queries, size_t k) {
    const size_t count = queries.size() / plain_.dim();
    std::vector<double> distances(count * k), true_distances(count * k);
    std::vector<int64_t> slots(count * k), true_slots(count * k);
    indexed_.search(queries.data(), count, k, distances.data(), slots.data());
    plain_.search(queries.data(), count, k, true_distances.data(), true_slots.data());
    return distances == true_distances && slots == true_slots;
  }

 private:
  ecore::knn::KeyStore indexed_, plain_;
};

}  // namespace check
