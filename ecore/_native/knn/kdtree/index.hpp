// The KD-tree backend: an exact index that follows a KeyStore's writes, with no pause to rebuild.
//
// Layout: a tree, and at times the tree that it replaces, with their leaves in one pool. Now and
// then the index reviews its tree. If the keys have multiplied or drifted, it starts an empty one
// on fresh axes; each later write or search then moves a few keys across, in random order, which
// makes the new tree balanced. Searches read both.
// A small table whose batches are answered by products has no use for its tree, so its written keys
// stay out of the tree until a search needs them there.
// Invariant: after update(), each live slot is in at most one leaf, with its present key. It is in
// none only while `incomplete_`.
// Complexity: a write's work is bounded by a few leaves, and by one fit to a sample of fixed size.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/product.hpp"
#include "knn/kdtree/sample.hpp"
#include "knn/kdtree/search.hpp"
#include "knn/kdtree/tree.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class Index final : public KeyIndex {
 public:
  // Needs a capacity below 2^32.
  explicit Index(const KeyStore& store)
      : store_(store), shape_(store.capacity(), store.dim()), leaves_(shape_, store.capacity()) {}

  void update(const int64_t* slots, size_t count) override {
    change([&] {
      // Refitting a leaf reads its keys from the store, so all outdated ones must go first.
      std::vector<Slot> orphans;
      for (size_t i = 0; i < count; ++i) erase(static_cast<Slot>(slots[i]), orphans);
      if (products_ahead_ > 0 && is_small()) {
        incomplete_ = true;
        return;
      }
      if (incomplete_) return restore_all();
      for (size_t i = 0; i < count; ++i) restore(static_cast<Slot>(slots[i]));
      for (const Slot slot : orphans) restore(slot);
    });
  }

  void search(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
              const Filter& filter) override {
    if (old_ || !tree_) change([&] { migrate(count * kMovesPerQuery); });
    const Call call{queries, k, distances, slots, filter};
    const size_t threads = worth_threads(count, k) ? num_threads() : 1;
    if (filter.mask) {
      const bool batch = count >= kPanelQueries && fits_product(k);
      if (allows_few(filter, k, batch)) {
        if (batch) return answer_by_product(call, 0, count, threads);
        return store_.scan(queries, count, k, distances, slots, filter);
      }
    }
    const bool may_multiply = count >= threads && suits_product(count / threads, k);
    if (may_multiply && products_ahead_ > 0 && store_.size() < 2 * probed_size_) {
      --products_ahead_;
      return answer_by_product(call, 0, count, threads);
    }
    products_ahead_ = 0;
    if (incomplete_) change([&] { restore_all(); });
    if (count < threads) return answer_each(call, 0, count, true);
    if (!may_multiply) return answer_by_tree(call, 0, count, threads);
    const size_t probes = store_.size() > shape_.leaf_keys ? 1 : 0;
    if (probes > 0 && share_read_for_first(call) < kPoorPruning)
      return answer_by_tree(call, 1, count, threads);
    if (is_small()) products_ahead_ = kProductsPerProbe;
    probed_size_ = store_.size();
    answer_by_product(call, probes, count, threads);
  }

  std::shared_ptr<SharedBasis>& shared_basis() override { return shared_; }

  void clear() override {
    tree_.reset();
    old_.reset();
    leaves_.clear();
    schedule_ = {};
    products_ahead_ = 0;
    incomplete_ = false;
  }

  size_t nbytes() const override {
    return leaves_.nbytes() + (tree_ ? tree_->nbytes() : 0) + (old_ ? old_->nbytes() : 0);
  }

  // The bytes that all searches so far have read. It shows how well they prune, without a clock.
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  static constexpr size_t kMovesPerWrite = 24;
  static constexpr size_t kMovesPerQuery = 8;
  static constexpr size_t kGrowth = 4;
  static constexpr size_t kMinWritesBetweenReviews = 16384;
  static constexpr size_t kMaxReviewsOfATree = 8;
  static constexpr double kWorthwhileGain = 1.25;
  // The shared basis is used if it has this share of a freshly fitted one's score.
  static constexpr double kAsGood = 0.98;
  static constexpr size_t kMaxInGroup = 256;
  // Up to this size, ranking the keys costs more than comparing them.
  static constexpr size_t kTinyTable = 256;
  // A product visits the empty slots too, so it does not suit a sparser table.
  static constexpr size_t kMaxSlotsPerKey = 16;
  // A tree that reads this share of its codes for a query prunes too little to beat a product.
  static constexpr double kPoorPruning = 0.9;
  // Up to this many slots, a search can afford to insert them all: it takes a few milliseconds.
  static constexpr size_t kSmallTable = 8192;
  // A small table that prunes poorly is taken to go on doing so for this many batches.
  static constexpr size_t kProductsPerProbe = 32;

  struct Schedule {
    size_t outgrown_at = kFirstReview;
    size_t writes = 0;  // Since the last review.
    size_t reviews = 0;
  };

  struct Call {
    const float* queries;
    size_t k;
    double* distances;
    int64_t* slots;
    Filter filter;
  };

  // Running out of memory halfway leaves no index, and the next call builds one from the store.
  template <class Step>
  void change(Step step) {
    try {
      if (tree_) return step();
      tree_ = std::make_unique<Tree>(store_, leaves_, std::make_shared<Basis>(shape_), 0);
      restore_all();
    } catch (...) {
      clear();
      throw;
    }
  }

  void erase(Slot slot, std::vector<Slot>& orphans) {
    const Leaves::Place place = leaves_.place(slot);
    if (!place.held) return;
    if (leaves_[place.leaf].tree == tree_->tag())
      return tree_->erase(slot, fewest_keys(shape_), orphans);
    old_->erase(slot, 1, orphans);
    if (old_->size() == 0) old_.reset();
  }

  // Inserts a slot if it is live and missing, and does a write's share of the upkeep.
  void restore(Slot slot) {
    if (!store_.live(slot) || leaves_.place(slot).held) return;
    migrate(kMovesPerWrite);
    tree_->insert(slot);
    ++schedule_.writes;
    if (!old_ && review_is_due()) review();
  }

  void restore_all() {
    for (size_t slot = 0; slot < store_.extent(); ++slot) restore(static_cast<Slot>(slot));
    incomplete_ = false;
  }

  bool is_small() const { return store_.extent() <= kSmallTable; }

  void migrate(size_t keys) {
    for (std::vector<Slot> none; old_ && keys > 0; --keys) {
      const Slot slot = old_->last_of_any_leaf(random_);
      erase(slot, none);
      tree_->insert(slot);
    }
  }

  bool outgrown() const { return tree_->size() >= schedule_.outgrown_at; }

  bool review_is_due() const {
    const size_t interval = std::max(store_.size(), kMinWritesBetweenReviews);
    return outgrown() || (schedule_.writes >= interval && tree_->size() >= kFirstReview);
  }

  void review() {
    schedule_.writes = 0;
    auto [basis, gain] = best_basis();
    const bool worn = ++schedule_.reviews == kMaxReviewsOfATree;
    if (!outgrown() && !worn && gain <= kWorthwhileGain) return;
    schedule_ = {tree_->size() * kGrowth};
    old_ = std::move(tree_);
    tree_ = std::make_unique<Tree>(store_, leaves_, std::move(basis), old_->tag() ^ 1);
  }

  // The axes that suit the keys now, and how many times better they are than the tree's.
  std::pair<std::shared_ptr<const Basis>, double> best_basis() {
    std::shared_ptr<const Basis> best = std::make_shared<Basis>(shape_);
    if (shape_.dim <= kBoxAxes) return {best, 1};
    std::vector<const float*> keys(Sample::size_for(shape_, tree_->size()));
    for (const float*& key : keys) key = store_.key(tree_->any_key(random_));
    const Sample sample(shape_, keys);
    auto fitted = std::make_shared<const Basis>(sample.fit());
    const double score = sample.score(*fitted);
    if (score > kWorthwhileGain * sample.score(*best)) {
      best = shared_->get();
      const bool suits = best && sample.is_near(*best) && sample.score(*best) >= kAsGood * score;
      if (!suits) shared_->set(best = std::move(fitted));
    }
    return {best, sample.score(*best) / std::max(sample.score(tree_->basis()), 1e-300)};
  }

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
  // A tree that rotates has found structure to prune by.
  bool suits_product(size_t rows, size_t k) const {
    const size_t dim = shape_.dim;
    if (rows < kPanelQueries || !fits_product(k)) return false;
    if (tree_->basis().rotates() || store_.extent() > kMaxSlotsPerKey * store_.size()) return false;
    if (store_.size() <= kTinyTable) return dim >= 32 || k <= 16;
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

  // The larger tree goes first, since it gives the better bound.
  template <class Visit>
  void for_each_tree(Visit visit) const {
    const Tree *first = tree_.get(), *second = old_.get();
    if (second && second->size() > first->size()) std::swap(first, second);
    if (first->size() > 0) visit(*first);
    if (second && second->size() > 0) visit(*second);
  }

  void start(const Call& call, size_t row, Query& query) const {
    query.start(call.queries + row * shape_.dim, call.k, call.filter);
  }

  static void finish(const Call& call, size_t row, Query& query) {
    query.nearest().drain(call.distances + row * call.k, call.slots + row * call.k);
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

  void answer_by_tree(const Call& call, size_t begin, size_t end, size_t threads) const {
    const size_t count = end - begin;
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
    Search search(store_, leaves_, group.size(), call.k, bytes_read_);
    for (size_t i = 0; i < group.size(); ++i) start(call, first + i * step, group[i]);
    for_each_tree([&](const Tree& tree) { search.together(tree, group.data(), group.size()); });
    for (size_t i = 0; i < group.size(); ++i) finish(call, first + i * step, group[i]);
  }

  // With `share_each`, all the threads work on one query at a time.
  void answer_each(const Call& call, size_t begin, size_t end, bool share_each = false) const {
    Search search(store_, leaves_, end - begin, call.k, bytes_read_);
    Query query;
    for (size_t row = begin; row < end; ++row) {
      start(call, row, query);
      for_each_tree([&](const Tree& tree) {
        share_each ? search.with_threads(tree, query) : search.alone(tree, query);
      });
      finish(call, row, query);
    }
  }

  const KeyStore& store_;
  const Shape shape_;
  Leaves leaves_;
  std::unique_ptr<Tree> tree_, old_;  // No tree_: the store has not been indexed yet.
  std::shared_ptr<SharedBasis> shared_ = std::make_shared<SharedBasis>();
  Schedule schedule_;
  Random random_;
  size_t products_ahead_ = 0;  // The batches that may go to a product without a probe.
  size_t probed_size_ = 0;     // They end sooner if the table grows to twice this size.
  bool incomplete_ = false;
  mutable std::atomic<uint64_t> bytes_read_{0};
};

}  // namespace ecore::knn::kdtree
