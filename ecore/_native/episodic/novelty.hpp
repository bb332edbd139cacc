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
    for (size_t i = 0; i < rows.count; ++i) {
      if (i > 0) tables->poll();
      const Rows row = rows.slice(i, 1, tables->dim());
      const size_t count = find_neighbors(row);
      KeyedTable& table = (*tables)[row.table_of(0)];
      // The neighbours count as used only once the row is sure to be stored, the nearest last.
      const auto touch = [&](size_t, size_t) {
        for (size_t j = count; j-- > 0;) table.touch(static_cast<Slot>(slots_[j]));
      };
      tables->write(row, false, touch, [&](size_t, Entry, Placement) {
        rewards[i] = reward(distances_.data(), count);
        distance_sum += sum(distances_.data(), count);
        distance_count += int64_t(count);
      });
      if (ended[i]) tables->clear(row.table_of(0));
    }
  }

 private:
  std::vector<double> distances_;
  std::vector<int64_t> slots_;

  // Puts one row's neighbours in those two, and counts them. Setting up a trip takes longer than
  // searching a short episode, so a native index is asked directly.
  size_t find_neighbors(const Rows& row) {
    KeyStore& store = (*tables)[row.table_of(0)].store();
    if (tables->is_native(row.table_of(0)) && store.change_count() == 0) {
      const size_t count = std::min(k, store.size());
      distances_.resize(count);
      slots_.resize(count);
      if (count > 0) store.search(row.keys, 1, count, distances_.data(), slots_.data());
      return count - static_cast<size_t>(std::count(slots_.begin(), slots_.end(), -1));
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
