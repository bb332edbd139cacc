// The neighbours that recent queries found. States recur in episodic control, and a query that has
// been searched before needs only those neighbours and the keys written since.
//
// Layout: the queries are a keyed LRU table of their own, with a result for each of the memory's
// tables beside each. All of it grows with use, to about kMaxBytes.
// Invariant: a result held the k nearest keys when its table had taken `writes` writes. So a key
// that is neither in it nor written since ranks after its k-th, and recalling is exact.
// Under a recall below 1, it loses nothing that the first search did not.
// Complexity: O(dim) to remember; O((k + writes since) dim) to recall.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "episodic/keyed_table.hpp"

namespace ecore::episodic {

class RecentSearches {
 public:
  // Small tables and narrow keys are searched about as fast as they are recalled.
  static bool pays(size_t keys, size_t dim, size_t k) {
    return dim >= 16 && keys >= KeyedTable::kLoggedFrom && keys >= 8 * k;
  }

  RecentSearches(size_t num_tables, size_t dim, size_t k)
      : num_tables_(num_tables),
        k_(k),
        store_(1 + kMaxBytes / bytes_per_query(num_tables, dim, k), dim),
        queries_(store_, 0, 32, true),
        results_(store_.capacity() * num_tables),
        neighbors_(results_.max_size() * k) {}

  size_t k() const { return k_; }

  size_t nbytes() const {
    return store_.nbytes() + queries_.nbytes() + results_.nbytes() + neighbors_.nbytes();
  }

  // Writes the k nearest keys of the table with this index, or returns false if it takes a search.
  bool recall(const float* query, size_t index, KeyedTable& table, double* distances,
              int64_t* slots) {
    const Slot known = queries_.find_key(query);
    if (known == kNoSlot) return false;
    const size_t at = known * num_tables_ + index;
    const Result result = results_[at];
    const size_t most_writes = std::min(table.size() / kKeysPerWrite, table.logged_writes());
    if (result.writes == 0 || table.writes() - result.writes > most_writes) return false;

    const Slot* neighbors = &neighbors_[at * k_];
    candidates_.assign(neighbors, neighbors + k_);
    for (uint64_t i = result.writes; i < table.writes(); ++i) {
      candidates_.push_back(table.written(i));
    }
    table.store().rank(query, 1, candidates_.data(), candidates_.size(), k_, distances, slots);
    // If a neighbour has been evicted or has moved away, any key may have taken its place.
    const std::pair last{distances[k_ - 1], slots[k_ - 1]};
    if (last > std::pair{result.farthest, int64_t{neighbors[k_ - 1]}}) return false;
    keep(known, index, table, distances, slots);
    return true;
  }

  // Takes k live slots of the table, nearest first.
  void remember(const float* query, size_t index, const KeyedTable& table, const double* distances,
                const int64_t* slots) {
    Slot known = queries_.find_key(query);
    if (known == kNoSlot) {
      queries_.reserve(1, 0, false);
      results_.grow(std::min(queries_.size() + 1, queries_.capacity()) * num_tables_);
      neighbors_.grow(results_.size() * k_);
      known = queries_.insert(query, nullptr);
      std::fill_n(&results_[known * num_tables_], num_tables_, Result{});
    }
    keep(known, index, table, distances, slots);
  }

 private:
  static constexpr size_t kMaxBytes = 8 << 20;
  static constexpr size_t kKeysPerWrite = 8;  // With more writes to catch up on, a search wins.

  struct Result {
    uint64_t writes;  // 0 for no result.
    double farthest;
  };

  static size_t bytes_per_query(size_t num_tables, size_t dim, size_t k) {
    constexpr size_t kBookkeeping = 64;
    return kBookkeeping + dim * sizeof(float) + num_tables * (sizeof(Result) + k * sizeof(Slot));
  }

  void keep(Slot known, size_t index, const KeyedTable& table, const double* distances,
            const int64_t* slots) {
    const size_t at = known * num_tables_ + index;
    results_[at] = {table.writes(), distances[k_ - 1]};
    std::copy_n(slots, k_, &neighbors_[at * k_]);
    queries_.touch(known);
  }

  size_t num_tables_, k_;
  KeyStore store_;
  KeyedTable queries_;
  PagedArray<Result> results_;  // (queries, tables)
  PagedArray<Slot> neighbors_;  // (queries, tables, k)
  std::vector<int64_t> candidates_;
};

}  // namespace ecore::episodic
