// Two callers search KD-trees of their own through the shared pool, by each of the threaded routes,
// and compare with a plain scan. For ThreadSanitizer.
#include <thread>

#include "kdtree_check.hpp"

namespace {

void search_and_write(size_t size, size_t dim, check::Kind kind) {
  ecore::Random random;
  check::Twins twins(size, dim);
  twins.set(0, check::draw(random, kind, size, dim));
  for (const size_t batch : {1, 2, 24, 1}) {
    check::require(twins.agree(check::draw(random, kind, batch, dim), 11), "threaded search");
    twins.set(random.below(size - 100), check::draw(random, kind, 100, dim));
  }
}

// The search that finishes such a build fits axes, which other tables of a memory may take.
void interrupt_a_build() {
  constexpr size_t kSize = 5000, kDim = 128;
  ecore::Random random;
  ecore::knn::KeyStore store(kSize, kDim);
  store.attach(new ecore::knn::kdtree::Index(store, 0.9));
  const auto keys = check::draw(random, check::Kind::correlated, kSize, kDim);
  for (size_t slot = 0; slot < kSize; ++slot) store.set(slot, &keys[slot * kDim]);
  check::require(store.flush([] { return -1; }) < 0, "the build is interrupted");
  check::require(store.must_search_in_order(), "an unfinished build is searched in order");
  double distance;
  int64_t slot;
  store.search(keys.data(), 1, 1, &distance, &slot);
  check::require(slot == 0 && !store.must_search_in_order(), "a search finishes the build");
}

}  // namespace

int main() {
  interrupt_a_build();
  ecore::runtime().threads = 3;
  // Large enough that threads share a lone query.
  std::thread other(search_and_write, 14'000, 512, check::Kind::even);
  // Just past the size at which one tree starts to replace another.
  search_and_write(8'200, 96, check::Kind::correlated);
  other.join();
  std::puts("threaded KD-tree searches agree with a scan");
}
