// The tables whose calls are routed together, because they share a trip to the device.
//
// Layout: one Chooser for all, and each table's store with the RoutedIndex that it owns.
// Invariant: both routes give the same bits, so a choice changes only the time.
// Complexity: O(1) a table in the call, beside the searches. Callers hold the tables' lock.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "knn/key_store.hpp"
#include "knn/routing/chooser.hpp"
#include "knn/routing/index.hpp"
#include "knn/search.hpp"

namespace ecore::knn::routing {

class Routes {
 public:
  // The device is never asked for more than `max_k` neighbours.
  explicit Routes(size_t max_k) : max_k_(max_k), chooser_(std::make_shared<Chooser>()) {}

  // Takes ownership of the tree. The store must be empty, and outlive this.
  void add(KeyStore& store, KeyIndex* tree) {
    std::unique_ptr<KeyIndex> owned(tree);
    auto index = std::make_unique<RoutedIndex>(store, std::move(owned), chooser_);
    tables_.push_back({&store, index.get()});
    store.attach(index.release());
  }

  Chooser& chooser() { return *chooser_; }
  RoutedIndex& index(size_t table) { return *tables_[table].index; }

  // Every call starts here. It needs at least one search, and a query in each.
  bool prefers_device(const TableSearch* searches, size_t count) {
    Work work;
    bool all_listed = true;
    for (const TableSearch* search = searches; search < searches + count; ++search) {
      const auto [store, index] = tables_[search->table];
      store->flush();
      // Without memory to list them, changes stay in the store, where the device cannot see them.
      all_listed = all_listed && store->change_count() == 0;
      work.dim = store->dim();
      work.k = std::max<double>(work.k, search->k);
      work.tables += 1;
      work.queries += search->count;
      work.keys += store->size();
      work.pairs += static_cast<double>(search->count) * store->size();
      work.tree_behind += index->tree_behind();
      work.device_behind += index->device_behind();
    }
    // The host scores every candidate again, so a device that rules out few keys saves nothing.
    const bool narrows = 2 * (work.k + 5) * work.tables <= work.keys;
    return chooser_->prefers_device(work, all_listed && narrows && work.k <= max_k_);
  }

  // Brings the call's trees up to date, and times `answer`, which searches their stores.
  template <class Answer>
  void by_trees(const TableSearch* searches, size_t count, Answer answer) {
    for (size_t i = 0; i < count; ++i) index(searches[i].table).catch_up_tree();
    chooser_->tree_took(seconds_for(answer));
  }

  // Polls and returns as KeyStore::search does.
  int by_tree(const TableSearch& search, const float* queries, int (*poll)()) {
    KeyStore& store = *tables_[search.table].store;
    int status = 0;
    by_trees(&search, 1, [&] {
      status = store.search(queries, search.count, search.k, search.distances, search.slots,
                            search.filter, poll);
    });
    return status;
  }

 private:
  struct Table {
    KeyStore* store;
    RoutedIndex* index;
  };

  size_t max_k_;
  std::shared_ptr<Chooser> chooser_;
  std::vector<Table> tables_;
};

}  // namespace ecore::knn::routing
