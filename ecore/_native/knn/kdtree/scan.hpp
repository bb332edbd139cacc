// Searches leaves: filters their keys by coarse codes, then by fine ones, and scores the rest.
//
// Coarse codes are read 16 axes at a time, and a block of 32 keys is dropped as soon as all of them
// are out of reach. What a step reads depends on the step before, so one leaf alone would wait for
// memory each time. Two visits take turns instead: each step ends by asking for the bytes of
// the next, which arrive while the other visit works.
// Complexity: O(keys dim) a leaf at worst, and often only the first stage of that.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "knn/distance.hpp"
#include "knn/kdtree/kernels.hpp"
#include "knn/kdtree/leaves.hpp"
#include "knn/kdtree/query.hpp"
#include "knn/kdtree/scale.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class LeafScan {
 public:
  LeafScan(const KeyStore& store, const Leaves& leaves, size_t k)
      : store_(store), shape_(leaves.shape()), leaves_(leaves), k_(k) {
    for (size_t i = 0; i < kMaxVisits; ++i) turns_[i] = &visits_[i];
  }

  size_t bytes_read() const { return bytes_read_; }
  size_t keys_scored() const { return keys_scored_; }

  // Starts a visit, which later calls finish. `gap` is the squared distance to the leaf's box. A
  // leaf is `cold` unless its coarse codes have just been read.
  void add(Query& query, LeafId id, float gap, bool cold) {
    Visit& visit = turn(open_++);
    visit.query = &query;
    visit.leaf = &leaves_[id];
    visit.grid = leaves_.grid(id);
    visit.gap = gap;
    visit.cold = cold;
    visit.unfetched.set = 0;
    visit.next = Step::begin;
    if (cold) {
      prefetch(visit.leaf);
      fetch(visit.grid, sizeof(StageGrid));
    } else if ((visit.next = begin(visit)) == Step::done) {
      --open_;
    }
    // A query's first leaves tighten its bound the most, so the next ones wait for them.
    const size_t leaves = query.count_leaf();
    work_down_to(query.bounded() ? std::min(leaves / 2, kMaxVisits - 1) : 0);
  }

  void finish() { work_down_to(0); }

 private:
  static constexpr size_t kMaxVisits = 2;        // More gained nothing.
  static constexpr size_t kBlocksPerTables = 4;  // Making a stage's tables costs as much as these.
  static constexpr size_t kMaxSkippedLeaves = 31;
  static constexpr size_t kMinBlocksAhead = 6;

  enum class Step { begin, stage, refine, score, done };

  struct Visit {
    Query* query;
    const Leaf* leaf;
    const StageGrid* grid;
    float gap;
    bool cold;
    Step next;
    Scale scale;
    size_t stage;       // The next that it will read, of coarse codes and then of fine ones.
    BlockSet blocks;    // Those within reach so far.
    Blocks unfetched;   // Those of them that the memory has not been asked for.
    unsigned fineness;  // Of the tables.
    float error;        // Of the fine codes so far, as Scale takes it.
    size_t span_axes;   // In the next span.
    size_t count;       // Of candidates.
    GapTables tables;
    uint8_t sums[kMaxLeafKeys];
    KeySet near[kMaxLeafBlocks];
    Candidate candidates[kMaxLeafKeys + 3];
  };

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

  size_t enough() const { return k_ + k_ / 4 + 2; }

  static uint8_t limit(const Visit& visit) { return visit.scale.limit(visit.query->reach()); }

  float fine_limit(const Visit& visit) const {
    return visit.scale.fine_limit(visit.query->reach(), visit.error, shape_.stride);
  }

  Visit& turn(size_t ahead) { return *turns_[(first_ + ahead) % kMaxVisits]; }

  void work_down_to(size_t most) {
    while (open_ > most) {
      Visit*& turn = turns_[first_++ % kMaxVisits];
      turn->next = take_step(*turn);
      if (turn->next == Step::done) {
        --open_;
      } else {
        std::swap(turn, turns_[(first_ + open_ - 1) % kMaxVisits]);
      }
    }
  }

  Step take_step(Visit& visit) {
    if (visit.next == Step::stage) return read_stage(visit);
    if (visit.next == Step::begin) return begin(visit);
    return visit.next == Step::refine ? refine(visit) : score(visit);
  }

  Step begin(Visit& visit) {
    const Query& query = *visit.query;
    if (query.excludes_box(visit.gap)) return Step::done;
    const double length =
        query.bounded() ? query.reach() : std::min(query.reach(), typical_distance(visit));
    visit.scale = Scale(length, visit.leaf->widest_step);
    visit.stage = 0;
    visit.error = 0;
    const size_t blocks = (visit.leaf->count + kBlockKeys - 1) / kBlockKeys;
    visit.blocks = UINT64_MAX >> (kMaxLeafBlocks - blocks);
    if (leaves_to_skip_ > 0 && query.bounded()) {
      --leaves_to_skip_;
      visit.stage = shape_.stages;
      std::fill_n(visit.near, blocks, ~KeySet{0});
      return choose_candidates(visit, visit.leaf->count);
    }
    prepare_stage(visit);
    return visit.cold ? Step::stage : read_stage(visit);
  }

  // From the query to the leaf's keys.
  double typical_distance(const Visit& visit) const {
    double squares = 0;
    for (size_t stage = 0; stage < shape_.stages; ++stage) {
      const StageGrid& grid = visit.grid[stage];
      const float zeros[kStageAxes] = {};
      squares += distance_(visit.query->point() + stage * kStageAxes, grid.origin, kStageAxes) +
                 distance_(grid.step, zeros, kStageAxes) / (kStepInDeviations * kStepInDeviations);
    }
    return std::sqrt(squares);
  }

  void prepare_stage(Visit& visit) {
    if (visit.cold) {
      visit.unfetched = leaves_.blocks(*visit.leaf, visit.stage, visit.blocks);
      fetch(visit.grid + visit.stage + 1, sizeof(StageGrid));
      // Asking for each chunk now lets the CPU look up all their pages at once.
      const size_t blocks_in_chunk = shape_.chunk_keys / kBlockKeys;
      for (BlockSet left = visit.blocks; left;) {
        const size_t block = lowest_bit(left);
        prefetch(visit.unfetched.codes(block));
        left &= ~(((BlockSet{1} << blocks_in_chunk) - 1) << (block & ~(blocks_in_chunk - 1)));
      }
    }
    StageQuery placed;
    const float* point = visit.query->point() + visit.stage * kStageAxes;
    visit.fineness = visit.scale.place(point, visit.grid[visit.stage], placed);
    kernels_.tabulate(placed, shape_.rows(visit.stage), visit.tables);
  }

  Step read_stage(Visit& visit) {
    for (;;) {
      const Survivors near = add_stage(visit);
      visit.blocks = near.blocks;
      if (near.keys == 0 || visit.stage == shape_.stages || suits_fine_codes(visit, near)) {
        note_outcome(visit, near);
        return near.keys ? choose_candidates(visit, near.keys) : Step::done;
      }
      prepare_stage(visit);
      if (visit.cold) return Step::stage;
    }
  }

  Survivors add_stage(Visit& visit) {
    const size_t index = visit.stage++;
    const uint8_t* before = index ? visit.sums : &kStartingSums[kMaxLeafKeys - visit.leaf->count];
    const Stage stage{leaves_.blocks(*visit.leaf, index, visit.blocks), visit.fineness, before,
                      visit.sums, visit.near};
    const size_t count = count_of(visit.blocks);
    bytes_read_ += count * stage.blocks.rows * kRowBytes + sizeof(StageGrid);
    if (!visit.cold) {
      ReadAhead none{};
      return kernels_.add_stage(stage, visit.tables, limit(visit), none);
    }
    ReadAhead ahead{visit.unfetched, nullptr};
    visit.unfetched.set = 0;
    Blocks* next = nullptr;
    for (size_t i = 0; i + 1 < open_ && !next; ++i) {
      if (turn(i).unfetched.set) next = &turn(i).unfetched;
    }
    for (size_t i = count - count_of(ahead.blocks.set); i < kMinBlocksAhead && ahead.blocks.set;
         ++i) {
      ahead.blocks.fetch_first();
    }
    ahead.next = next;
    const Survivors near = kernels_.add_stage(stage, visit.tables, limit(visit), ahead);
    if (next && !ahead.next) *next = ahead.blocks;
    return near;
  }

  // Whether so few keys are left in each block that reading them one by one costs less.
  bool suits_fine_codes(const Visit& visit, const Survivors& near) const {
    if (shape_.fine_bytes == 0 || !visit.query->bounded()) return false;
    const size_t stages = std::min<size_t>(shape_.stages - visit.stage, 4);
    return 2 * near.keys <= stages * (count_of(near.blocks) + kBlocksPerTables);
  }

  // Among wide keys with no structure, all distances are so alike that coarse codes rule out few.
  // Each time that happens in a row, twice as many leaves go straight to their fine codes.
  void note_outcome(const Visit& visit, const Survivors& near) {
    if (shape_.fine_bytes == 0 || !visit.query->bounded()) return;
    const bool wasted = 2 * near.keys > visit.leaf->count;
    leaves_to_skip_ = wasted ? next_skip_ : 0;
    next_skip_ = wasted ? std::min(2 * next_skip_ + 1, kMaxSkippedLeaves) : 0;
  }

  Step choose_candidates(Visit& visit, size_t count) {
    const bool many = count > enough() && (!visit.query->bounded() || shape_.fine_bytes == 0);
    if (many) score_likeliest(visit);
    list(visit, visit.near);
    if (visit.count == 0) return Step::done;
    if (shape_.fine_bytes == 0) return take_slots(visit);
    // The axes that the coarse codes have covered are unlikely to suffice.
    visit.span_axes = round_up(visit.stage * kStageAxes, kCacheLine);
    visit.stage = 0;
    return fetch_span(visit);
  }

  // The keys with the least sums go first, and their distances rule out most of the others.
  void score_likeliest(Visit& visit) {
    if (visit.query->filter().mask) list(visit, visit.near);
    KeySet likeliest[kMaxLeafBlocks];
    for (int low = 0, high = limit(visit);;) {
      const auto middle = static_cast<uint8_t>(low + (high - low) / 3);
      const size_t count = kernels_.select(visit.sums, visit.blocks, middle, likeliest);
      if (low >= high || count - k_ <= enough() - k_) break;
      low = count < k_ ? middle + 1 : low;
      high = count < k_ ? high : middle;
    }
    list(visit, likeliest);
    take_slots(visit);
    score(visit);
    kernels_.select(visit.sums, visit.blocks, limit(visit), visit.near);
    for (BlockSet left = visit.blocks; left; left &= left - 1) {
      visit.near[lowest_bit(left)] &= ~likeliest[lowest_bit(left)];
    }
  }

  // Makes the marked keys the candidates. One that the filter does not allow gets the largest sum.
  void list(Visit& visit, const KeySet* keys) const {
    Candidate* const candidates = visit.candidates;
    size_t count = kernels_.list(keys, visit.blocks, candidates);
    while (count > 0 && candidates[count - 1].key >= visit.leaf->count) --count;
    visit.count = count;
    const Filter& filter = visit.query->filter();
    if (!filter.mask) return;
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint32_t key = (candidates[kept] = candidates[i]).key;
      const bool allowed = filter.allows(leaves_.slot(*visit.leaf, key));
      visit.sums[key] |= allowed ? 0 : 255;
      kept += allowed;
    }
    visit.count = kept;
  }

  Span next_span(const Visit& visit) const {
    return leaves_.span(*visit.leaf, visit.stage * kStageAxes, visit.span_axes);
  }

  Step fetch_span(const Visit& visit) const {
    const Span span = next_span(visit);
    fetch(visit.grid + visit.stage, span.axes / kStageAxes * sizeof(StageGrid));
    for (size_t i = 0; i < std::min(visit.count, kCandidatesAhead); ++i)
      span.fetch(visit.candidates[i].key);
    return Step::refine;
  }

  Step refine(Visit& visit) {
    const Span span = next_span(visit);
    SpanQuery placed;
    const float* point = visit.query->point() + visit.stage * kStageAxes;
    visit.error += kernels_.place_span(point, visit.grid + visit.stage, span.axes,
                                       visit.scale.factor(), placed);
    visit.stage += span.axes / kStageAxes;
    bytes_read_ += visit.count * span.axes;
    visit.count = kernels_.add_span(span, placed, visit.candidates, visit.count, fine_limit(visit));
    if (visit.count == 0) return Step::done;
    if (visit.stage < shape_.stages) return fetch_span(visit);
    if (visit.count > enough()) {
      std::sort(visit.candidates, visit.candidates + visit.count,
                [](const Candidate& a, const Candidate& b) { return a.sum < b.sum; });
    }
    return take_slots(visit);
  }

  Step take_slots(Visit& visit) const {
    for (size_t i = 0; i < visit.count; ++i) {
      const Slot slot = visit.candidates[i].key =
          leaves_.slot(*visit.leaf, visit.candidates[i].key);
      if (i < kCandidatesAhead) fetch_key(slot);
    }
    return Step::score;
  }

  Step score(Visit& visit) {
    Query& query = *visit.query;
    for (size_t first = 0; first < visit.count; first += kCandidatesAhead) {
      const float most = fine_limit(visit);
      const size_t end = std::min(first + kCandidatesAhead, visit.count);
      Slot slots[kCandidatesAhead];
      double distances[kCandidatesAhead];
      size_t count = 0;
      for (size_t i = first; i < end; ++i) {
        if (visit.candidates[i].sum > most) continue;
        const size_t ahead = i + kCandidatesAhead;
        if (ahead < visit.count && visit.candidates[ahead].sum <= most)
          fetch_key(visit.candidates[ahead].key);
        slots[count] = visit.candidates[i].key;
        distances[count] = distance_(query.key(), store_.key(slots[count]), shape_.dim);
        ++count;
      }
      for (size_t i = 0; i < count; ++i) query.nearest().offer(distances[i], slots[i]);
      query.tighten();
      keys_scored_ += count;
      bytes_read_ += count * shape_.dim * sizeof(float);
    }
    return Step::done;
  }

  const KeyStore& store_;
  const Shape shape_;
  const Leaves& leaves_;
  const size_t k_;
  const Kernels& kernels_ = kernels();
  const DistanceKernel distance_ = distance_kernel();

  size_t bytes_read_ = 0;
  size_t keys_scored_ = 0;
  size_t leaves_to_skip_ = 0, next_skip_ = 0;

  // A ring of all the visits. The `open_` from `first_` on are under way, in the order of turns.
  Visit* turns_[kMaxVisits];
  size_t first_ = 0, open_ = 0;
  Visit visits_[kMaxVisits];
};

}  // namespace ecore::knn::kdtree
