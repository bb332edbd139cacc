// Gathers a call's searches of all a memory's tables, so that a device is visited once for them.
//
// Native indexes are searched directly, and any other backend through the host.
// Layout: a list of searches, and their queries in the same order. Results go where each search
// points, so that room must stay put until make() returns.
// Invariant: either every search of a trip has a mask, or none has.
// Complexity: O(dim) a query, beside its search.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "episodic/host.hpp"
#include "episodic/keyed_table.hpp"
#include "knn/search.hpp"
#include "knn/tables_on_threads.hpp"

namespace ecore::episodic {

class Trip {
 public:
  Trip(std::vector<KeyedTable>& tables, GuardedHost& host)
      : tables_(tables), host_(host), dim_(tables[0].store().dim()) {}

  // Whether add() now adds to a search of this table.
  bool is_at(size_t table) const { return !searches_.empty() && searches_.back().table == table; }

  // Starts a search that has no queries yet. If the trip has grown long, it is made first.
  void start(const knn::TableSearch& search) {
    if (queries_.size() >= kMaxCoordinates) make();
    searches_.push_back(search);
  }

  // Adds a query to the latest search.
  void add(const float* query) {
    ++searches_.back().count;
    queries_.insert(queries_.end(), query, query + dim_);
  }

  // Answers the searches, and empties the trip.
  void make() {
    if (searches_.empty()) return;
    const knn::TableSearch* searches = searches_.data();
    const size_t count = searches_.size();
    const auto by_host = [&] { return host_.search(searches, count, queries_.data()); };
    knn::routing::Routes* routes = host_.routes();
    if (routes && searches->filter.mask) {
      by_host();  // A device takes no mask, so the backend routes a wider search by itself.
    } else if (routes) {
      const bool answered = routes->prefers_device(searches, count) && by_host();
      if (!answered) routes->by_trees(searches, count, [this] { make_natively(); });
    } else if (tables_[searches->table].store().indexed()) {
      make_natively();
    } else {
      by_host();
    }
    searches_.clear();
    queries_.clear();
  }

 private:
  static constexpr size_t kMaxCoordinates = 1 << 22;  // Of queries. More take another trip.
  // In coordinates that a flat scan would compare: a search between two polls covers about
  // kSearchWork of them, and one below kBriefSearchWork is not worth a poll.
  static constexpr size_t kSearchWork = size_t{1} << 33;
  static constexpr size_t kBriefSearchWork = size_t{1} << 28;

  void make_natively() {
    const auto store_of = [this](size_t table) -> KeyStore& { return tables_[table].store(); };
    if (knn::search_on_threads(searches_, queries_.data(), store_of)) return;
    const float* queries = queries_.data();
    for (const knn::TableSearch& search : searches_) {
      search_natively(search, queries);
      queries += search.count * dim_;
    }
  }

  void search_natively(const knn::TableSearch& search, const float* queries) {
    const auto [table, count, k, distances, slots, filter] = search;
    KeyStore& store = tables_[table].store();
    const size_t work = store.size() * dim_, step = std::max<size_t>(kSearchWork / work, 16);
    for (size_t start = 0; start < count; start += step) {
      const size_t length = std::min(step, count - start);
      store.search(queries + start * dim_, length, k, distances + start * k, slots + start * k,
                   filter, [this] { return host_.poll(), 0; });
      if (length > 1 && length * work > kBriefSearchWork) host_.poll();
    }
  }

  std::vector<KeyedTable>& tables_;
  GuardedHost& host_;
  size_t dim_;
  std::vector<knn::TableSearch> searches_;
  std::vector<float> queries_;
};

}  // namespace ecore::episodic
