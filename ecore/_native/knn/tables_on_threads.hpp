// Gives each table of a call its own thread, where no table has enough queries to share out.
//
// An agent that reads every action's table for one state makes such calls.
#pragma once

#include <cstddef>
#include <vector>

#include "base/runtime.hpp"
#include "knn/key_store.hpp"
#include "knn/search.hpp"

namespace ecore::knn {

// Returns false, having searched nothing, if the call is too short to gain or too long to go
// without a poll. Needs stores with native indexes.
template <class StoreOf>
bool search_on_threads(const std::vector<TableSearch>& searches, const float* queries,
                       StoreOf store_of) {
  // In coordinates that a flat scan would compare.
  constexpr size_t kMinWork = size_t{1} << 22, kMaxWork = size_t{1} << 31;
  constexpr size_t kMaxQueries = 8;
  if (searches.size() < 2 || num_threads() < 2) return false;
  size_t work = 0, last_table = 0;
  std::vector<const float*> starts;
  for (const TableSearch& search : searches) {
    const KeyStore& store = store_of(search.table);
    // Catching up on writes is work of unknown length. Boxes prune narrow keys to little work.
    if (search.count > kMaxQueries || store.change_count() > 0 || store.dim() <= 8) return false;
    if (store.must_search_in_order()) return false;
    // No two threads may search one table.
    if (!starts.empty() && search.table <= last_table) return false;
    last_table = search.table;
    work += search.count * store.size() * store.dim();
    starts.push_back(queries);
    queries += search.count * store.dim();
  }
  if (work < kMinWork || work > kMaxWork) return false;
  parallel_for(searches.size(), [&](size_t i) {
    const auto [table, count, k, distances, slots, filter] = searches[i];
    store_of(table).search(starts[i], count, k, distances, slots, filter, [] { return 0; });
  });
  return true;
}

}  // namespace ecore::knn
