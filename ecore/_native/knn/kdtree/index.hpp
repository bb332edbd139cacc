// The KD-tree backend: an index that follows a KeyStore's writes, and picks each search's route.
//
// The smallest tables are scanned, and have no tree. A small table whose batches are answered by
// products has no use for its tree either, so its written keys stay out of the tree until a search
// needs them there. Under a recall below 1, each k has an audit, whose plan the tree's searches
// follow. All other routes are exact.
// Invariant: if the forest exists, it has seen every update.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/audit.hpp"
#include "knn/kdtree/forest.hpp"
#include "knn/kdtree/marks.hpp"
#include "knn/kdtree/product.hpp"
#include "knn/kdtree/search.hpp"
#include "knn/key_store.hpp"
#include "knn/scan/small_scan.hpp"

namespace ecore::knn::kdtree {

class Index final : public KeyIndex {
 public:
  // Needs a capacity below 2^32, and a recall above 0 and at most 1.
  explicit Index(const KeyStore& store, double recall = 1)
      : store_(store), shape_(store.capacity(), store.dim(), recall < 1), recall_(recall) {}

  void update(const int64_t* slots, size_t count) override {
    if (is_scanned()) return scan_.update(slots, count);
    if (!forest_ || store_.suits_rebuild(count)) {
      clear();
      return change([] {});
    }
    change([&] { forest_->update(slots, count, products_ahead_ == 0 || !is_small()); });
  }

  bool start_build() override {
    clear();
    return !is_scanned();
  }

  bool build_some() override {
    if (is_scanned()) return false;  // A signal handler may have cleared the store between steps.
    try {
      if (!forest_) forest_ = std::make_unique<Forest>(store_, shape_, shared_);
      return forest_->build_some();
    } catch (...) {
      clear();
      throw;
    }
  }

  void search(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
              const Filter& filter) override {
    const Call call{queries, k, distances, slots, filter};
    const size_t threads = worth_threads(count, k) ? num_threads() : 1;
    if (filter.mask) {
      const bool batch = count >= kPanelQueries && fits_product(k);
      if (allows_few(filter, k, batch)) {
        if (batch) return answer_by_product(call, 0, count, threads);
        return store_.scan(queries, count, k, distances, slots, filter);
      }
    }
    if (!is_scanned()) change([&] { forest_->note_queries(count); });
    const bool may_multiply = count >= threads && suits_product(count / threads, k);
    if (is_scanned()) {
      if (may_multiply && (k <= kFewNeighbors || shape_.dim > kWidestScannedBatch))
        return answer_by_product(call, 0, count, threads);
      return answer_by_scan(call, count, threads);
    }
    if (may_multiply && products_ahead_ > 0 && store_.size() < 2 * probed_size_) {
      --products_ahead_;
      return answer_by_product(call, 0, count, threads);
    }
    products_ahead_ = 0;
    change([&] { forest_->complete(); });
    const size_t probes = may_multiply && store_.size() > shape_.leaf_keys ? 1 : 0;
    if (!may_multiply || (probes > 0 && share_read_for_first(call) < kPoorPruning)) {
      if (may_miss(call)) return answer_with_audit(call, probes, count);
      return answer_by_tree(call, probes, count);
    }
    if (is_small()) products_ahead_ = kProductsPerProbe;
    probed_size_ = store_.size();
    answer_by_product(call, probes, count, threads);
  }

  std::shared_ptr<SharedBasis>& shared_basis() override { return shared_; }

  // Of two tables that fit axes, the later may take the earlier one's. Which neighbours are missed
  // depends on the axes, so no race between threads may decide that.
  bool must_search_in_order() const override {
    return recall_ < 1 && !is_scanned() && (!forest_ || forest_->search_may_fit_axes());
  }

  void clear() override {
    scan_.clear();
    forest_.reset();
    audits_.clear();
    products_ahead_ = 0;
  }

  size_t nbytes() const override {
    size_t total = scan_.nbytes() + (forest_ ? forest_->nbytes() : 0);
    for (const Audit& audit : audits_) total += audit.nbytes();
    return total;
  }

  // The bytes that all searches so far have read. It shows how well they prune, without a clock.
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  static constexpr size_t kMaxAudits = 16;
  static constexpr size_t kMaxOddNoted = 32;
  static constexpr size_t kMaxInGroup = 256;
  // Up to this size, ranking the keys costs more than comparing them.
  static constexpr size_t kTinyTable = 256;
  // For more neighbours than this, a scan ranks its keys faster than a product does.
  static constexpr size_t kFewNeighbors = 4;
  // For wider keys, comparing them takes most of the time, and a product does that faster.
  static constexpr size_t kWidestScannedBatch = 128;
  // A product visits the empty slots too, so it does not suit a sparser table.
  static constexpr size_t kMaxSlotsPerKey = 16;
  // A tree that reads this share of its codes for a query prunes too little to beat a product.
  static constexpr double kPoorPruning = 0.9;
  // Up to this many slots, a search can afford to insert them all: it takes a few milliseconds.
  static constexpr size_t kSmallTable = 8192;
  // A small table that prunes poorly is taken to go on doing so for this many batches. That spares
  // a small dictionary the upkeep of the keys that every training step moves.
  static constexpr size_t kProductsPerProbe = 32;

  struct Call {
    const float* queries;
    size_t k;
    double* distances;
    int64_t* slots;
    Filter filter;
    const Plan* plan = &kExact;
    const size_t* rows = nullptr;  // Null, or where each query and its results are.

    size_t row(size_t index) const { return rows ? rows[index] : index; }
    double farthest(size_t index) const { return distances[row(index) * k + k - 1]; }
  };

  // Running out of memory halfway leaves no forest, and the next call builds one from the store.
  template <class Step>
  void change(Step step) {
    while (build_some()) continue;
    try {
      step();
    } catch (...) {
      clear();
      throw;
    }
  }

  bool is_scanned() const { return store_.extent() <= most_scanned_; }
  bool is_small() const { return store_.extent() <= kSmallTable; }

  // A filtered search's neighbours are unlike those that an audit has seen, so it stays exact. So
  // does one with too few keys to skip any.
  bool may_miss(const Call& call) const {
    return recall_ < 1 && !call.filter.mask && call.filter.ceiling == Filter::kNoCeiling &&
           store_.size() >= std::max(kFirstReview, 4 * call.k);
  }

  Audit& audit_for(size_t k) {
    if (era_ != forest_->era()) audits_.clear();
    era_ = forest_->era();
    for (Audit& audit : audits_) {
      if (audit.k() == k) return audit;
    }
    if (audits_.size() == kMaxAudits) audits_.erase(audits_.begin());
    return audits_.emplace_back(k, recall_, shape_);
  }

  // The picked queries go first, so that the others' plan has their evidence.
  void answer_with_audit(Call call, size_t begin, size_t end) {
    Audit& audit = audit_for(call.k);
    std::vector<size_t> picked, others;
    for (size_t row = begin; row < end; ++row)
      (audit.picks(random_) ? picked : others).push_back(row);
    call.rows = picked.data();
    answer_by_tree(call, 0, picked.size());
    for (size_t i = 0; i < picked.size(); ++i) {
      audit.note(marks_of_neighbors(call, i), call.farthest(i));
      if (!audit.wants_trial()) continue;
      const uint64_t coarse_bytes = bytes_for(call, i, audit.plan(false));
      audit.note_trial(coarse_bytes, bytes_for(call, i, audit.plan(true)));
    }
    call.rows = others.data();
    call.plan = &audit.plan();
    answer_by_tree(call, 0, others.size());
    if (!audit.may_miss()) return;
    std::vector<size_t> odd;
    call.plan = &kExact;
    for (size_t i = 0; i < others.size(); ++i) {
      if (audit.is_odd(call.farthest(i)) || misses_a_match(call, i)) odd.push_back(others[i]);
    }
    call.rows = odd.data();
    answer_by_tree(call, 0, odd.size());
    // A batch may be all odd, and a few of them say as much as the rest.
    for (size_t i = 0; i < std::min(odd.size(), kMaxOddNoted); ++i)
      audit.note_odd(marks_of_neighbors(call, i));
  }

  // Needs a query that has been answered exactly. Where k is large, it takes some ranks at random.
  std::vector<Audit::Neighbor> marks_of_neighbors(const Call& call, size_t index) {
    const size_t row = call.row(index), count = std::min(call.k, Audit::kMaxNeighbors);
    Plan plan;
    plan.by_signs = shape_.sign_rows > 0;
    Query query;
    query.start(call.queries + row * shape_.dim, call.k, call.filter, plan);
    std::vector<double> scratch;
    std::vector<Audit::Neighbor> neighbors;
    const Tree* entered = nullptr;
    for (size_t i = 0; i < count; ++i) {
      const size_t rank = count == call.k ? i : random_.below(call.k);
      const int64_t found = call.slots[row * call.k + rank];
      if (found < 0) continue;  // Only if another thread has written a NaN into the query.
      const auto slot = static_cast<Slot>(found);
      const Tree& tree = forest_->tree_of(slot);
      if (std::exchange(entered, &tree) != &tree) query.enter(leaves(), tree, scratch);
      neighbors.push_back({found, marks_of(slot, query, call.farthest(index), tree, leaves())});
    }
    return neighbors;
  }

  // Searches again for one of a call's queries, and returns the results in place of writing them.
  std::pair<std::vector<double>, std::vector<int64_t>> answer_aside(const Call& call, size_t index,
                                                                    const Filter& filter,
                                                                    const Plan& plan) const {
    std::vector<double> distances(call.k);
    std::vector<int64_t> slots(call.k);
    const float* query = call.queries + call.row(index) * shape_.dim;
    answer_each({query, call.k, distances.data(), slots.data(), filter, &plan}, 0, 1);
    return {std::move(distances), std::move(slots)};
  }

  uint64_t bytes_for(const Call& call, size_t index, const Plan& plan) const {
    const uint64_t before = bytes_read_;
    answer_aside(call, index, call.filter, plan);
    return bytes_read_ - before;
  }

  bool misses_a_match(const Call& call, size_t index) const {
    if (call.filter.exact_within == 0) return false;
    Filter near;
    near.ceiling = call.filter.exact_within;
    const auto [distances, slots] = answer_aside(call, index, near, kExact);
    for (size_t i = 0; i < call.k && distances[i] <= near.ceiling; ++i) {
      if (slots[i] != call.slots[call.row(index) * call.k + i]) return true;
    }
    return false;
  }

  const Leaves& leaves() const { return forest_->leaves(); }

  // Whether a search may read more codes than a cache holds. Boxes prune narrow keys too well.
  bool reads_widely() const {
    return shape_.width > 8 && store_.size() * shape_.code_bytes > Search::kCellBytes;
  }

  // With m of n keys allowed, the tree passes k n / m keys to find k of them, and looks at many
  // times that number. Comparing the query with all m may cost less, and more so in a product.
  bool allows_few(const Filter& filter, size_t k, bool by_product) const {
    const auto m = static_cast<double>(filter.count), n = static_cast<double>(store_.size());
    // The narrower the keys, the fewer the tree looks at. These factors are measured.
    const size_t width = std::min<size_t>(shape_.dim, 8);
    const size_t factor = by_product ? 8 * width * width : 4;
    return m * m <= static_cast<double>(factor * k) * n && 4 * m <= n;
  }

  bool fits_product(size_t k) const {
    return k <= Product::kMaxNeighbors && shape_.dim <= Product::kMaxWidth;
  }

  // Whether a product would beat a tree that prunes nothing, with this many queries to a thread.
  // A product rounds all the keys for each call, which only enough queries of enough coordinates
  // repay. A tree that rotates has found some structure, so only a long exact batch is worth the
  // probe that may show it to be too little. These sizes are measured.
  bool suits_product(size_t rows, size_t k) const {
    const size_t dim = shape_.dim;
    if (rows < kPanelQueries || !fits_product(k)) return false;
    if (forest_ && forest_->rotates() && (rows < 64 || recall_ < 1)) return false;
    if (store_.extent() > kMaxSlotsPerKey * store_.size()) return false;
    if (store_.size() <= kTinyTable) return true;
    return dim >= 32 && rows * dim >= 2048;
  }

  // Answers the first query, which shows how well the tree prunes these keys.
  double share_read_for_first(const Call& call) const {
    const uint64_t before = bytes_read_;
    answer_each(call, 0, 1);
    const size_t codes = store_.size() * shape_.code_bytes;
    return static_cast<double>(bytes_read_ - before) / static_cast<double>(codes);
  }

  bool worth_threads(size_t count, size_t k) const {
    const size_t keys_read =
        shape_.width > 8 ? store_.size() : std::min<size_t>(store_.size(), 4096);
    const size_t nanoseconds = 300 + (keys_read / 64 + k) * shape_.width;
    return count * nanoseconds > 100'000;
  }

  void start(const Call& call, size_t index, Query& query) const {
    query.start(call.queries + call.row(index) * shape_.dim, call.k, call.filter, *call.plan);
  }

  static void finish(const Call& call, size_t index, Query& query) {
    const size_t first = call.row(index) * call.k;
    query.nearest().drain(call.distances + first, call.slots + first);
  }

  template <class Task>
  static void run(size_t tasks, size_t threads, Task task) {
    if (threads > 1) return parallel_for(tasks, task);
    for (size_t i = 0; i < tasks; ++i) task(i);
  }

  // Groups are as large as can be, to share more reading.
  static size_t group_count(size_t rows, size_t threads) {
    return round_up((rows + kMaxInGroup - 1) / kMaxInGroup, threads);
  }

  void answer_by_scan(const Call& call, size_t count, size_t threads) {
    scan_.prepare(call.k);
    run(threads, threads, [&](size_t part) {
      size_t bytes = 0;
      for (size_t row = count * part / threads; row < count * (part + 1) / threads; ++row) {
        bytes += scan_.run(call.queries + row * shape_.dim, call.k, call.filter,
                           call.distances + row * call.k, call.slots + row * call.k);
      }
      bytes_read_.fetch_add(bytes, std::memory_order_relaxed);
    });
  }

  void answer_by_tree(const Call& call, size_t begin, size_t end) const {
    const size_t count = end - begin, threads = worth_threads(count, call.k) ? num_threads() : 1;
    if (count == 0) return;
    if (count < threads) return answer_each(call, begin, end, true);
    if (reads_widely() && count > threads) {
      // Each group takes every n-th row, so that the groups cost about the same.
      const size_t groups = group_count(count, threads);
      return run(groups, threads, [&](size_t i) { answer_together(call, begin + i, end, groups); });
    }
    const size_t tasks = threads == 1 ? 1 : std::min(count, 8 * threads);
    run(tasks, threads, [&](size_t i) {
      answer_each(call, begin + count * i / tasks, begin + count * (i + 1) / tasks);
    });
  }

  void answer_by_product(const Call& call, size_t begin, size_t end, size_t threads) const {
    const size_t panels = (end - begin + kPanelQueries - 1) / kPanelQueries;
    const size_t groups = std::min(panels, group_count(end - begin, threads));
    run(groups, threads, [&](size_t i) {
      const size_t first = begin + panels * i / groups * kPanelQueries;
      const size_t last = std::min(end, begin + panels * (i + 1) / groups * kPanelQueries);
      Product product(store_, call.queries + first * shape_.dim, last - first, call.k, call.filter);
      bytes_read_ += product.run(call.distances + first * call.k, call.slots + first * call.k);
    });
  }

  // The rows first, first + step, and so on.
  void answer_together(const Call& call, size_t first, size_t end, size_t step) const {
    std::vector<Query> group((end - first + step - 1) / step);
    Search search(store_, leaves(), group.size(), call.k, bytes_read_);
    for (size_t i = 0; i < group.size(); ++i) start(call, first + i * step, group[i]);
    forest_->for_each_tree(
        [&](const Tree& tree) { search.together(tree, group.data(), group.size()); });
    for (size_t i = 0; i < group.size(); ++i) finish(call, first + i * step, group[i]);
  }

  // With `share_each`, all the threads work on one query at a time.
  void answer_each(const Call& call, size_t begin, size_t end, bool share_each = false) const {
    Search search(store_, leaves(), end - begin, call.k, bytes_read_);
    Query query;
    for (size_t row = begin; row < end; ++row) {
      start(call, row, query);
      forest_->for_each_tree([&](const Tree& tree) {
        share_each ? search.with_threads(tree, query) : search.alone(tree, query);
      });
      finish(call, row, query);
    }
  }

  const KeyStore& store_;
  const Shape shape_;
  const double recall_;
  const size_t most_scanned_ = scan::SmallScan::most_slots(shape_.dim);
  scan::SmallScan scan_{store_};
  std::unique_ptr<Forest> forest_;
  std::shared_ptr<SharedBasis> shared_ = std::make_shared<SharedBasis>();
  std::vector<Audit> audits_;
  size_t era_ = 0;  // The forest's, when the audits began.
  Random random_;
  size_t products_ahead_ = 0;  // The batches that may go to a product without a probe.
  size_t probed_size_ = 0;     // They end sooner if the table grows to twice this size.
  mutable std::atomic<uint64_t> bytes_read_{0};
};

}  // namespace ecore::knn::kdtree
