// One query's search of one leaf: it filters the keys by their coarse codes, then by their fine
// ones, and scores the rest exactly.
//
// Coarse codes are read 16 axes at a time, and a block of 32 keys is dropped as soon as all of them
// are out of reach. What each step reads depends on the step before, so a step ends by asking the
// memory for the bytes of the next, and the caller can do other work while they arrive.
// Complexity: O(keys dim) at worst, and often only the first stage of that.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "knn/distance.hpp"
#include "knn/kdtree/kernels.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/query.hpp"
#include "knn/kdtree/scale.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class Visit {
 public:
  // What all the visits of one thread's search add to.
  struct Shared {
    size_t bytes_read = 0;
    size_t keys_scored = 0;
    size_t leaves_to_skip = 0, next_skip = 0;  // See note_outcome().
  };

  Visit(const KeyStore& store, const Leaves& leaves, size_t k, Shared& shared)
      : store_(store), shape_(leaves.shape()), leaves_(leaves), k_(k), shared_(shared) {}

  bool done() const { return next_ == Step::done; }

  // Needs the last visit to be done. `gap` is the squared distance to the leaf's box. A leaf is
  // `cold` unless its coarse codes have just been read.
  void start(Query& query, LeafId id, float gap, bool cold) {
    query_ = &query;
    leaf_ = &leaves_[id];
    grid_ = leaves_.grid(id);
    gap_ = gap;
    cold_ = cold;
    next_ = Step::begin;
    fetch(leaf_, cold ? sizeof(Leaf) : 1);
    fetch(grid_, sizeof(StageGrid));
  }

  // Does nothing once it is done. It prefetches the `other` visit's next stage as it reads its own.
  void take_step(Visit& other) {
    if (next_ == Step::stage) {
      next_ = read_stage(other);
    } else if (next_ == Step::begin) {
      next_ = begin(other);
    } else if (next_ == Step::refine) {
      next_ = refine();
    } else if (next_ == Step::slots) {
      next_ = take_slots();
    } else if (next_ == Step::score) {
      next_ = score();
    }
  }

 private:
  static constexpr size_t kBlocksPerTables = 4;  // Making a stage's tables costs as much as these.
  static constexpr size_t kMaxSkippedLeaves = 31;
  static constexpr size_t kMinBlocksAhead = 24;

  enum class Step { begin, stage, refine, slots, score, done };

  // The sums that a leaf's keys start from: zeros, and then a block's worth of vacant columns.
  static constexpr auto kStartingSums = [] {
    std::array<uint8_t, kMaxLeafKeys + kBlockKeys> sums{};
    for (size_t i = kMaxLeafKeys; i < sums.size(); ++i) sums[i] = 255;
    return sums;
  }();

  static void fetch(const void* start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += kCacheLine)
      prefetch(static_cast<const char*>(start) + at);
  }

  // The first lines only: the hardware follows a longer key by itself.
  void fetch_key(Slot slot) const {
    fetch(store_.key(slot), std::min<size_t>(shape_.dim, 64) * sizeof(float));
  }

  // This many candidates are few enough to score without ranking them first.
  size_t enough() const { return k_ + k_ / 4 + 2; }

  uint8_t limit() const { return scale_.limit(query_->reach_after(stage_)); }

  float fine_limit() const { return scale_.fine_limit(query_->reach(), error_, shape_.stride); }

  Step begin(Visit& other) {
    const Query& query = *query_;
    if (query.excludes_box(gap_)) return Step::done;
    const double length =
        query.bounded() ? query.reach() : std::min(query.reach(), typical_distance());
    scale_ = Scale(length, leaf_->widest_step);
    stage_ = 0;
    error_ = 0;
    const size_t blocks = (leaf_->count + kBlockKeys - 1) / kBlockKeys;
    blocks_ = UINT64_MAX >> (kMaxLeafBlocks - blocks);
    if (shared_.leaves_to_skip > 0 && query.bounded()) {
      --shared_.leaves_to_skip;
      stage_ = shape_.stages;
      std::fill_n(near_keys_, blocks, ~KeySet{0});
      return choose_candidates(leaf_->count);
    }
    prepare_stage();
    return cold_ ? Step::stage : read_stage(other);
  }

  // From the query to the leaf's keys. It sets the scale while the query has no bound to set it.
  double typical_distance() const {
    double squares = 0;
    for (size_t stage = 0; stage < shape_.stages; ++stage) {
      const StageGrid& grid = grid_[stage];
      const float zeros[kStageAxes] = {};
      squares += distance_(query_->point() + stage * kStageAxes, grid.origin, kStageAxes) +
                 distance_(grid.step, zeros, kStageAxes) / (kStepInDeviations * kStepInDeviations);
    }
    return std::sqrt(squares);
  }

  void prepare_stage() {
    if (cold_) {
      unfetched_ = leaves_.blocks(*leaf_, stage_, blocks_);
      fetch(grid_ + stage_ + 1, sizeof(StageGrid));
      // Asking for each chunk now lets the CPU look up all their pages at once.
      const size_t blocks_in_chunk = shape_.chunk_keys / kBlockKeys;
      for (BlockSet left = blocks_; left;) {
        const size_t block = lowest_bit(left);
        prefetch_far(unfetched_.codes(block));
        left &= ~(((BlockSet{1} << blocks_in_chunk) - 1) << (block & ~(blocks_in_chunk - 1)));
      }
    }
    StageQuery placed;
    const float* point = query_->point() + stage_ * kStageAxes;
    fineness_ = scale_.place(point, grid_[stage_], placed);
    kernels_.tabulate(placed, shape_.rows(stage_), tables_);
  }

  Step read_stage(Visit& other) {
    for (;;) {
      const Survivors near = add_stage(other);
      blocks_ = near.blocks;
      if (near.keys == 0 || stage_ == shape_.stages || suits_fine_codes(near)) {
        note_outcome(near);
        return near.keys ? choose_candidates(near.keys) : Step::done;
      }
      prepare_stage();
      if (cold_) return Step::stage;
    }
  }

  Survivors add_stage(Visit& other) {
    const size_t index = stage_++;
    const uint8_t* before = index ? sums_ : &kStartingSums[kMaxLeafKeys - leaf_->count];
    const Stage stage{leaves_.blocks(*leaf_, index, blocks_), fineness_, before, sums_, near_keys_};
    const size_t count = count_of(blocks_);
    shared_.bytes_read += count * stage.blocks.rows * kRowBytes + sizeof(StageGrid);
    if (!cold_) {
      ReadAhead none{};
      return kernels_.add_stage(stage, tables_, limit(), none);
    }
    ReadAhead ahead{unfetched_, nullptr};
    unfetched_.set = 0;
    for (size_t i = count - count_of(ahead.blocks.set); i < kMinBlocksAhead && ahead.blocks.set;
         ++i) {
      ahead.blocks.fetch_first();
    }
    if (other.unfetched_.set) ahead.next = &other.unfetched_;
    const Survivors near = kernels_.add_stage(stage, tables_, limit(), ahead);
    if (other.unfetched_.set && !ahead.next) other.unfetched_ = ahead.blocks;
    return near;
  }

  // Whether so few keys are left in each block that reading them one by one costs less.
  bool suits_fine_codes(const Survivors& near) const {
    if (shape_.fine_bytes == 0 || !query_->bounded()) return false;
    const size_t stages = std::min<size_t>(shape_.stages - stage_, 4);
    return 2 * near.keys <= stages * (count_of(near.blocks) + kBlocksPerTables);
  }

  // Among wide keys with no structure, all distances are so alike that coarse codes rule out few.
  // Each time that happens in a row, twice as many leaves go straight to their fine codes. On
  // noise of several hundred axes, that saves a third of the time.
  void note_outcome(const Survivors& near) {
    if (shape_.fine_bytes == 0 || !query_->bounded()) return;
    const bool wasted = 2 * near.keys > leaf_->count;
    shared_.leaves_to_skip = wasted ? shared_.next_skip : 0;
    shared_.next_skip = wasted ? std::min(2 * shared_.next_skip + 1, kMaxSkippedLeaves) : 0;
  }

  Step choose_candidates(size_t count) {
    const bool many = count > enough() && (!query_->bounded() || shape_.fine_bytes == 0);
    if (many) score_likeliest();
    list(near_keys_);
    if (count_ == 0) return Step::done;
    if (shape_.fine_bytes == 0) return take_slots();
    // The axes that the coarse codes have covered are unlikely to suffice.
    span_axes_ = round_up(stage_ * kStageAxes, kCacheLine);
    stage_ = 0;
    return fetch_span();
  }

  // The keys with the least sums go first, and their distances rule out most of the others.
  void score_likeliest() {
    if (query_->filter().mask) list(near_keys_);
    KeySet likeliest[kMaxLeafBlocks];
    // This searches for a sum that admits from k to enough() keys. A count below k wraps around.
    for (int low = 0, high = limit();;) {
      const auto middle = static_cast<uint8_t>(low + (high - low) / 3);
      const size_t count = kernels_.select(sums_, blocks_, middle, likeliest);
      if (low >= high || count - k_ <= enough() - k_) break;
      low = count < k_ ? middle + 1 : low;
      high = count < k_ ? high : middle;
    }
    list(likeliest);
    // Where many sums tie, any k keys give a bound, and the fine codes sort out the rest.
    if (shape_.fine_bytes > 0) count_ = std::min(count_, 2 * enough());
    KeySet scored[kMaxLeafBlocks] = {};
    for (size_t i = 0; i < count_; ++i) {
      scored[candidates_[i].key / kBlockKeys] |= KeySet{1} << candidates_[i].key % kBlockKeys;
    }
    take_slots();
    score();
    kernels_.select(sums_, blocks_, limit(), near_keys_);
    for (size_t block = 0; block < kMaxLeafBlocks; ++block) near_keys_[block] &= ~scored[block];
  }

  // Makes the marked keys the candidates. One that the filter does not allow gets the largest sum.
  void list(const KeySet* keys) {
    Candidate* const candidates = candidates_;
    size_t count = kernels_.list(keys, blocks_, candidates);
    while (count > 0 && candidates[count - 1].key >= leaf_->count) --count;
    count_ = count;
    const Filter& filter = query_->filter();
    if (!filter.mask) return;
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint32_t key = (candidates[kept] = candidates[i]).key;
      const bool allowed = filter.allows(leaves_.slot(*leaf_, key));
      sums_[key] |= allowed ? 0 : 255;
      kept += allowed;
    }
    count_ = kept;
  }

  Span next_span() const { return leaves_.span(*leaf_, stage_ * kStageAxes, span_axes_); }

  Step fetch_span() const {
    const Span span = next_span();
    fetch(grid_ + stage_, span.axes / kStageAxes * sizeof(StageGrid));
    for (size_t i = 0; i < std::min(count_, kCandidatesAhead); ++i) span.fetch(candidates_[i].key);
    return Step::refine;
  }

  Step refine() {
    const Span span = next_span();
    SpanQuery placed;
    const float* point = query_->point() + stage_ * kStageAxes;
    error_ += kernels_.place_span(point, grid_ + stage_, span.axes, scale_.factor(), placed);
    stage_ += span.axes / kStageAxes;
    shared_.bytes_read += count_ * span.axes;
    count_ = kernels_.add_span(span, placed, candidates_, count_, fine_limit());
    if (count_ == 0) return Step::done;
    if (stage_ < shape_.stages) return fetch_span();
    if (count_ > enough()) {
      std::sort(candidates_, candidates_ + count_,
                [](const Candidate& a, const Candidate& b) { return a.sum < b.sum; });
    }
    for (size_t i = 0; i < std::min(count_, kCandidatesAhead); ++i)
      prefetch(&leaves_.slot(*leaf_, candidates_[i].key));
    return Step::slots;
  }

  Step take_slots() {
    for (size_t i = 0; i < count_; ++i) {
      const Slot slot = candidates_[i].key = leaves_.slot(*leaf_, candidates_[i].key);
      if (i < kCandidatesAhead) fetch_key(slot);
    }
    return Step::score;
  }

  Step score() {
    Query& query = *query_;
    for (size_t first = 0; first < count_; first += kCandidatesAhead) {
      const float most = fine_limit();
      const size_t end = std::min(first + kCandidatesAhead, count_);
      Slot slots[kCandidatesAhead];
      double distances[kCandidatesAhead];
      size_t count = 0;
      for (size_t i = first; i < end; ++i) {
        if (candidates_[i].sum > most) continue;
        const size_t ahead = i + kCandidatesAhead;
        if (ahead < count_ && candidates_[ahead].sum <= most) fetch_key(candidates_[ahead].key);
        slots[count] = candidates_[i].key;
        distances[count] = distance_(query.key(), store_.key(slots[count]), shape_.dim);
        ++count;
      }
      for (size_t i = 0; i < count; ++i) query.nearest().offer(distances[i], slots[i]);
      query.tighten();
      shared_.keys_scored += count;
      shared_.bytes_read += count * shape_.dim * sizeof(float);
    }
    return Step::done;
  }

  const KeyStore& store_;
  const Shape& shape_;
  const Leaves& leaves_;
  const size_t k_;
  Shared& shared_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();

  Query* query_;
  const Leaf* leaf_;
  const StageGrid* grid_;
  float gap_;
  bool cold_;
  Step next_ = Step::done;
  Scale scale_;
  size_t stage_;  // The next to be read, of coarse codes and then of fine ones.

  BlockSet blocks_;     // Those within reach so far.
  Blocks unfetched_{};  // Those of them that the memory has not been asked for.
  unsigned fineness_;   // Of the tables.
  GapTables tables_;
  uint8_t sums_[kMaxLeafKeys];
  KeySet near_keys_[kMaxLeafBlocks] = {};

  float error_;       // Of the fine codes so far, as Scale takes it.
  size_t span_axes_;  // The most in a span.
  size_t count_;
  Candidate candidates_[kMaxLeafKeys + 3];
};

}  // namespace ecore::knn::kdtree
