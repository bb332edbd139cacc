// Searches for a batch of queries without the tree, by an integer matrix product. This is for keys
// that leave nothing to prune: 16-bit codes rank them so finely that little more than k are scored.
//
// Layout: queries lie in panels, one in each vector lane. Keys are rounded a tile at a time, and
// nothing is kept between calls. Each query keeps the k least upper bounds on its distances,
// which start at the filter's ceiling, and the keys whose lower bound is not above them all.
// Complexity: O(keys dim) for a query, and as much again for the batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "knn/distance.hpp"
#include "knn/kdtree/grid.hpp"
#include "knn/kdtree/kernels.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class Product {
 public:
  static constexpr size_t kMaxWidth = 2048;  // Coordinates of 1e17 cannot overflow a float32 sum.
  static constexpr size_t kMaxNeighbors = 64;

  Product(const KeyStore& store, const float* queries, size_t count, size_t k, const Filter& filter)
      : store_(store),
        filter_(filter),
        dim_(store.dim()),
        pairs_((dim_ + 1) / 2),
        k_(k),
        queries_(queries),
        count_(count),
        error_(relative_error(dim_)),
        centre_(dim_),
        tile_codes_(kTileKeys * 2 * pairs_),
        panels_((count + kPanelQueries - 1) / kPanelQueries),
        panel_codes_(panels_.size() * pairs_),
        least_(panels_.size() * k, Lanes::filled(rounded_up(filter.ceiling))),
        room_(room_for(k)),
        candidates_(count * room_),
        candidate_counts_(count) {
    choose_centre();
    for (size_t row = 0; row < count; ++row) add_to_panel(row);
  }

  // Writes (count, k) results as Nearest::drain does, and returns the bytes read.
  size_t run(double* distances, int64_t* slots) {
    for (size_t slot = 0; slot < store_.extent();) {
      slot = fill_tile(slot);
      for (size_t panel = 0; panel < panels_.size(); ++panel) {
        bound_distances(panel);
        collect_candidates(panel);
      }
      if (scored_ > TooManyTies::limit(count_, k_, dim_)) throw TooManyTies();
    }
    for (size_t row = 0; row < count_; ++row) rank(row, distances + row * k_, slots + row * k_);
    return (count_ * filter_.allowed_of(store_.size()) * sizeof(int16_t) +
            scored_ * sizeof(float)) *
           dim_;
  }

 private:
  static constexpr size_t kTileKeys = 128;
  static constexpr size_t kVectors = kPanelQueries / 4;
  static constexpr size_t kLead = 2;
  static constexpr float kCodeLength = 32000;  // Two such codes' dot product fits 31 bits.
  static constexpr float kUnderflow = 0x1p-80f;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  struct Candidate {
    float lower;
    Slot slot;
  };

  static constexpr size_t room_for(size_t k) { return 4 * k + 32; }

  static float rounded_up(double value) {
    const double largest = std::numeric_limits<float>::max();
    return std::nextafter(static_cast<float>(std::min(value, largest)), kInfinity);
  }

  const float* query(size_t row) const { return queries_ + row * dim_; }

  // Rounding to codes moves a vector by a share e of its length, and so 2 a.b by at most
  // (2 e + e^2) (|a|^2 + |b|^2). The second term covers all the float32 arithmetic.
  static float relative_error(size_t dim) {
    const auto size = static_cast<float>(dim);
    const float e = 0.5f * std::sqrt(size) / kCodeLength;
    return 2.01f * e + (size + 64) * 0x1p-23f;
  }

  // Any centre would be correct. A median of three is near the middle even if one is an outlier.
  void choose_centre() {
    const float *a = query(0), *b = query(count_ / 2), *c = query(count_ - 1);
    for (size_t i = 0; i < dim_; ++i) centre_[i] = median(a[i], b[i], c[i]);
  }

  Rounded measure(const float* key) const {
    const size_t whole = dim_ / 32 * 32;
    float squared = kernels_.rough_distance(key, centre_.data(), whole);
    for (size_t i = whole; i < dim_; ++i) squared += (key[i] - centre_[i]) * (key[i] - centre_[i]);
    const float padded = squared + kUnderflow;
    return {std::sqrt(padded) / kCodeLength, squared - error_ * padded, squared + error_ * padded};
  }

  void encode(const float* key, float step, size_t place) {
    kernels_.round_finely(key, centre_.data(), 1 / step, dim_, &tile_codes_[place * 2 * pairs_]);
  }

  void add_to_panel(size_t row) {
    const size_t index = row / kPanelQueries, lane = row % kPanelQueries;
    const Rounded rounded = measure(query(row));
    encode(query(row), rounded.step, 0);
    PanelRow* rows = &panel_codes_[index * pairs_];
    for (size_t pair = 0; pair < pairs_; ++pair) {
      std::copy_n(&tile_codes_[2 * pair], 2, rows[pair].codes[lane]);
    }
    Panel& panel = panels_[index];
    panel.twice_step.values[lane] = 2 * rounded.step;
    panel.low.values[lane] = rounded.low;
    panel.high.values[lane] = rounded.high;
    panel.used |= 1u << lane;
  }

  // Takes the next allowed keys from this slot on, and returns the slot after them.
  size_t fill_tile(size_t slot) {
    for (tile_size_ = 0; tile_size_ < kTileKeys && slot < store_.extent(); ++slot) {
      slot = filter_.next_allowed(slot, store_.extent());
      if (store_.live(slot)) tile_slots_[tile_size_++] = static_cast<Slot>(slot);
    }
    // Keys are measured a little ahead, so that rounding does not wait for a square root.
    for (size_t i = 0; i < tile_size_ + kLead; ++i) {
      if (i < tile_size_) tile_[i] = measure(store_.key(tile_slots_[i]));
      if (i >= kLead) encode(store_.key(tile_slots_[i - kLead]), tile_[i - kLead].step, i - kLead);
    }
    return slot;
  }

  // No query's k-th distance within the filter's ceiling is above this.
  const Lanes& limit(size_t panel) const { return least_[panel * k_ + k_ - 1]; }

  // Lists the tile's keys that are within some query's limit, and lowers the limits by them.
  void bound_distances(size_t index) {
    const Panel& panel = panels_[index];
    int32_t dots[kTileKeys][kPanelQueries];
    kernels_.multiply(tile_codes_.data(), round_up(tile_size_, kProductKeys),
                      &panel_codes_[index * pairs_], pairs_, dots[0]);
    uint8_t screened[kTileKeys];
    const size_t count = kernels_.screen(tile_, dots[0], tile_size_, panel, limit(index), screened);
    near_count_ = 0;
    for (size_t j = 0; j < count; ++j) {
      const size_t i = screened[j];
      const Rounded key = tile_[i];
      Lanes& lower = lower_[near_count_];
      Float4 upper[kVectors];
      for (size_t v = 0; v < kVectors; ++v) {
        store4(lower.values + 4 * v, panel.lower(key, dots[i], v));
        upper[v] = panel.upper(key, dots[i], v);
      }
      // The limits may have fallen since the screening.
      if ((lower.at_most(limit(index)) & panel.used) == 0) continue;
      near_slots_[near_count_++] = tile_slots_[i];
      keep_least(&least_[index * k_], upper);
    }
  }

  // An insertion sort in every lane at once, with no branch to mispredict.
  ECORE_INLINE void keep_least(Lanes* least, Float4* carried) const {
    for (Lanes* rank = least; rank != least + k_; ++rank) {
      for (size_t v = 0; v < kVectors; ++v) {
        const Float4 held = rank->four(v);
        store4(rank->values + 4 * v, min4(held, carried[v]));
        carried[v] = max4(held, carried[v]);
      }
    }
  }

  void collect_candidates(size_t panel) {
    for (size_t i = 0; i < near_count_; ++i) {
      uint32_t lanes = lower_[i].at_most(limit(panel)) & panels_[panel].used;
      for (; lanes; lanes &= lanes - 1) {
        const size_t lane = lowest_bit(lanes), row = panel * kPanelQueries + lane;
        if (candidate_counts_[row] == room_) make_room(row);
        candidates_[row * room_ + candidate_counts_[row]++] = {lower_[i].values[lane],
                                                               near_slots_[i]};
      }
    }
  }

  // Scoring waits for the final limit, unless ties keep the list full.
  void make_room(size_t row) {
    drop_outdone(row);
    if (candidate_counts_[row] <= room_ / 2) return;
    double distances[kMaxNeighbors];
    int64_t slots[kMaxNeighbors];
    rank(row, distances, slots);
    std::sort(slots, slots + k_);
    size_t& count = candidate_counts_[row] = 0;
    for (size_t i = 0; i < k_; ++i) {
      if (slots[i] < 0) continue;  // Only if another thread has written a NaN into the query.
      candidates_[row * room_ + count++] = {-kInfinity, static_cast<Slot>(slots[i])};
    }
  }

  void drop_outdone(size_t row) {
    const float most = limit(row / kPanelQueries).values[row % kPanelQueries];
    Candidate* list = &candidates_[row * room_];
    size_t kept = 0;
    for (size_t i = 0; i < candidate_counts_[row]; ++i) {
      list[kept] = list[i];
      kept += list[kept].lower <= most;
    }
    candidate_counts_[row] = kept;
  }

  // Writes the k nearest candidates.
  void rank(size_t row, double* distances, int64_t* slots) {
    drop_outdone(row);
    const Candidate* list = &candidates_[row * room_];
    const size_t count = candidate_counts_[row];
    double exact[room_for(kMaxNeighbors)];
    for (size_t i = 0; i < count; ++i)
      exact[i] = distance_(query(row), store_.key(list[i].slot), dim_);
    scored_ += count;
    rank_by_counting(exact, count, [&](size_t i) { return list[i].slot; }, k_, distances, slots);
  }

  const KeyStore& store_;
  const Filter filter_;
  const size_t dim_, pairs_, k_;
  const float* const queries_;
  const size_t count_;
  const float error_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();
  std::vector<float> centre_;
  size_t scored_ = 0;

  size_t tile_size_ = 0;
  Rounded tile_[kTileKeys];
  Slot tile_slots_[kTileKeys];
  std::vector<int16_t> tile_codes_;  // (kTileKeys, 2 pairs)

  // The tile's keys that are near some query of the panel in hand, with their lower bounds.
  size_t near_count_ = 0;
  Slot near_slots_[kTileKeys];
  Lanes lower_[kTileKeys];

  std::vector<Panel> panels_;
  std::vector<PanelRow> panel_codes_;  // (panels, pairs)
  std::vector<Lanes> least_;           // (panels, k): upper bounds, ascending.

  const size_t room_;
  std::vector<Candidate> candidates_;  // (queries, room), each list in order of slot.
  std::vector<size_t> candidate_counts_;
};

}  // namespace ecore::knn::kdtree
