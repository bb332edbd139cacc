// Episodic novelty (Never Give Up): one keyed table per environment, and one shared running mean.
//
// Invariant: a key's neighbours join the running mean in the same step as the key joins its table.
// Rows are taken in order, so a batch equals its rows given one at a time.
//
// Complexity: one search and one insertion per row. Ending an episode is O(its length).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "episodic/keyed_tables.hpp"
#include "knn/scan/scoring.hpp"

namespace ecore::episodic {

struct Novelty {
  KeyedTables* tables = nullptr;
  size_t k = 0;
  double epsilon = 0, cluster_distance = 0, offset = 0, max_similarity = 0;
  // Of the squared distances to all neighbours so far.
  double distance_sum = 0;
  int64_t distance_count = 0;

  // The reward that each row would get if it were observed next.
  void peek(const Rows& rows, double* rewards) const {
    tables->for_each_read_chunk(rows, k, [&](size_t start, const Rows& chunk) {
      const Found found = tables->find(chunk, Seek::neighbors, k);
      for (size_t i = 0; i < chunk.count; ++i) {
        rewards[start + i] = reward(found.distances(i), found.count(i));
      }
    });
  }

  // Rewards each row, stores it, and then empties its table if its episode `ended`.
  void observe(const Rows& rows, const uint8_t* ended, double* rewards) {
    for (size_t i = 0, work = 0; i < rows.count; ++i) {
      if (work > kWorkPerPoll) {
        tables->poll();
        work = 0;
      }
      if (i + 2 < rows.count) fetch_ahead(rows, i);
      const Rows row = rows.slice(i, 1, tables->dim());
      const bool is_native = tables->is_native(row.table_of(0));
      const size_t count = find_neighbors(row, is_native);
      KeyedTable& table = (*tables)[row.table_of(0)];
      work += (table.size() + 16) * (tables->dim() + 16);
      tables->insert(row, [&] {
        rewards[i] = reward(distances_.data(), count);
        distance_sum += sum(distances_.data(), count);
        distance_count += int64_t(count);
        if (is_native) return table.touch_neighbors(slots_.data(), count);
        // A plug-in may name a neighbour twice. The nearest is used last.
        for (size_t j = count; j-- > 0;) table.touch(static_cast<Slot>(slots_[j]));
      });
      if (ended[i]) tables->clear(row.table_of(0), Room::kept_if_small);
    }
  }

 private:
  static constexpr size_t kWorkPerPoll = 1 << 20;  // In coordinates that a flat scan compares.

  std::vector<double> distances_;
  std::vector<int64_t> slots_;

  // Many short episodes do not fit the nearest cache together. A store says where its keys are, so
  // it is fetched a row before them.
  void fetch_ahead(const Rows& rows, size_t row) const {
    const auto* store = reinterpret_cast<const char*>(&(*tables)[rows.table_of(row + 2)].store());
    for (size_t at = 0; at < sizeof(KeyStore); at += kCacheLine) prefetch(store + at);
    (*tables)[rows.table_of(row + 1)].fetch();
  }

  // Puts one row's neighbours in those two, and counts them. Setting up a trip takes longer than
  // searching a short episode, so a native index is asked directly.
  size_t find_neighbors(const Rows& row, bool is_native) {
    KeyStore& store = (*tables)[row.table_of(0)].store();
    if (is_native && store.change_count() == 0) {
      const size_t count = std::min(k, store.size());
      if (count == 0) return 0;
      distances_.resize(std::max(count, distances_.size()));
      slots_.resize(std::max(count, slots_.size()));
      if (knn::scan::is_few_in_a_row(store)) {
        knn::scan::score_few(store, row.keys, count, distances_.data(), slots_.data());
        return count;
      }
      store.search(row.keys, 1, count, distances_.data(), slots_.data());
      return count - static_cast<size_t>(std::count(&slots_[0], &slots_[0] + count, -1));
    }
    const Found found = tables->find(row, Seek::neighbors, k);
    distances_.assign(found.distances(0), found.distances(0) + found.count(0));
    slots_.assign(found.slots(0), found.slots(0) + found.count(0));
    return found.count(0);
  }

  static double sum(const double* values, size_t count) {
    return std::accumulate(values, values + count, 0.0);
  }

  // The mean that scales the distances counts these distances too.
  double reward(const double* distances, size_t count) const {
    if (count == 0) return 0;
    const double mean = (distance_sum + sum(distances, count)) / (double(distance_count) + count);
    double kernels = 0;
    for (size_t j = 0; j < count; ++j) {
      const double scaled = mean > 0 ? std::max(distances[j] / mean - cluster_distance, 0.0) : 0.0;
      kernels += epsilon / (scaled + epsilon);
    }
    const double similarity = std::sqrt(kernels) + offset;
    return similarity > max_similarity ? 0 : 1 / similarity;
  }
};

}  // namespace ecore::episodic
