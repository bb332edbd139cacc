// An index's trees, and the upkeep that makes them follow a KeyStore's writes without a pause.
//
// Layout: a tree, and at times the tree that it replaces, with their leaves in one pool. Now and
// then the tree is reviewed. If the keys have multiplied or drifted, an empty one is started on
// fresh axes; each later write or search then moves some keys across, in random order, which
// makes the new tree balanced. Searches read both. A call that changes much of the store builds a
// new tree in bulk instead.
// Invariant: each live slot is in at most one leaf, with its present key. After complete() it is in
// exactly one.
// Complexity: a write's work is bounded by a few leaves, and by one step of a review.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "knn/kdtree/build.hpp"
#include "knn/kdtree/review.hpp"
#include "knn/kdtree/tree.hpp"
#include "knn/key_store.hpp"

namespace ecore::knn::kdtree {

class Forest {
 public:
  Forest(const KeyStore& store, const Shape& shape, std::shared_ptr<SharedBasis> shared)
      : store_(store),
        shape_(shape),
        leaves_(shape, store.capacity()),
        shared_(std::move(shared)) {}

  const Leaves& leaves() const { return leaves_; }
  bool rotates() const { return tree_->basis().rotates(); }
  // It rises when the axes change so much that what was learned about searches no longer holds.
  size_t era() const { return era_; }

  // There is no tree yet if Ctrl-C has stopped a bulk build in its review.
  bool search_may_fit_axes() const { return incomplete_ || !tree_; }

  const Tree& tree_of(Slot slot) const {
    return leaves_[leaves_.place(slot).leaf].tree == tree_->tag() ? *tree_ : *old_;
  }

  // The larger tree goes first, since it gives the better bound.
  template <class Visit>
  void for_each_tree(Visit visit) const {
    const Tree *first = tree_.get(), *second = old_.get();
    if (second && second->size() > first->size()) std::swap(first, second);
    if (first->size() > 0) visit(*first);
    if (second && second->size() > 0) visit(*second);
  }

  size_t nbytes() const {
    return leaves_.nbytes() + (tree_ ? tree_->nbytes() : 0) + (old_ ? old_->nbytes() : 0) +
           (review_ ? review_->nbytes() : 0);
  }

  // Takes one step of the first tree's build, and returns whether there are more. All the methods
  // below need that to be finished. Any that throws leaves the forest unusable.
  bool build_some() {
    if (tree_) {
      if (!build_) return false;
      build_->take_step();
      if (build_->done()) build_.reset();
    } else if (review_ && !review_->done()) {
      review_->take_step(*shared_);
    } else {
      start_build();
    }
    return true;
  }

  // As KeyIndex::update. Without `insert`, the keys stay out of the trees until complete().
  void update(const int64_t* slots, size_t count, bool insert) {
    // Refitting a leaf reads its keys from the store, so all outdated ones must go first.
    std::vector<Slot> orphans;
    for (size_t i = 0; i < count; ++i) erase(static_cast<Slot>(slots[i]), orphans);
    incomplete_ |= !insert;
    if (!insert) return;
    if (incomplete_) return complete();
    allow_refits(count);
    for (const Slot slot : orphans) restore(slot);
    for (size_t i = 0; i < count; ++i) write(static_cast<Slot>(slots[i]));
    grow_if_idle();
  }

  void complete() {
    if (!incomplete_) return;
    allow_refits(store_.extent());
    for (size_t slot = 0; slot < store_.extent(); ++slot) write(static_cast<Slot>(slot));
    incomplete_ = false;
  }

  // Does these queries' share of a move to a new tree. Only writes start one: the tree that served
  // until the last write will do for a table that is only searched.
  void note_queries(size_t count) {
    if (!old_) return;
    allow_refits(count);
    move_keys(count * std::max(kCoordinatesMovedPerQuery / shape_.stride, kMovesPerWrite));
    grow_if_idle();
  }

 private:
  // Searches read two trees until all keys have moved, so calls move as many as they can afford.
  static constexpr size_t kMovesPerWrite = 24;
  static constexpr size_t kCoordinatesMovedPerQuery = 4096;
  static constexpr size_t kCallsPerRefit = 16;
  static constexpr size_t kGrowth = 4;
  static constexpr size_t kMinWritesBetweenReviews = 16384;
  static constexpr size_t kMaxReviewsOfATree = 8;

  struct Schedule {
    size_t outgrown_at = kFirstReview;
    size_t writes = 0;  // Since the last review.
    size_t reviews = 0;
  };

  // Enough keys get a review first, and then this is called again.
  void start_build() {
    std::vector<Slot> slots;
    slots.reserve(store_.size());
    for (size_t slot = 0; slot < store_.extent(); ++slot) {
      if (store_.live(slot)) slots.push_back(static_cast<Slot>(slot));
    }
    std::shared_ptr<const Basis> basis = std::make_shared<Basis>(shape_);
    if (review_) {
      basis = std::exchange(review_, nullptr)->best();
      schedule_ = {std::max(slots.size() * kGrowth, kFirstReview)};
    } else if (slots.size() >= kFirstReview) {
      return start_review(slots.size(), basis, [&] { return slots[random_.below(slots.size())]; });
    }
    leaves_.expect(slots.size());
    tree_ = std::make_unique<Tree>(store_, leaves_, std::move(basis), 0);
    if (!slots.empty()) build_ = std::make_unique<Build>(*tree_, shape_, std::move(slots), random_);
  }

  // No slot is drawn twice. A key that was both fitted to and held out would make even noise seem
  // to have principal axes. A sample is at most a quarter of the keys, so few draws are wasted.
  template <class AnyKey>
  void start_review(size_t size, std::shared_ptr<const Basis> present, AnyKey any_key) {
    std::vector<const float*> keys(Sample::size_for(shape_, size));
    std::unordered_set<Slot> drawn(keys.size());
    for (const float*& key : keys) {
      Slot slot = any_key();
      while (!drawn.insert(slot).second) slot = any_key();
      key = store_.key(slot);
    }
    review_ = std::make_unique<Review>(shape_, std::move(keys), std::move(present));
  }

  void erase(Slot slot, std::vector<Slot>& orphans) {
    const Leaves::Place place = leaves_.place(slot);
    if (!place.held) return;
    if (leaves_[place.leaf].tree == tree_->tag())
      return tree_->erase(slot, fewest_keys(shape_), orphans);
    old_->erase(slot, 1, orphans);
    if (old_->size() == 0) old_.reset();
  }

  // Inserts a slot if it is live and missing, and returns whether it was.
  bool restore(Slot slot) {
    if (!store_.live(slot) || leaves_.place(slot).held) return false;
    tree_->insert(slot);
    return true;
  }

  void write(Slot slot) {
    if (!restore(slot)) return;
    ++schedule_.writes;
    if (old_) return move_keys(kMovesPerWrite);
    if (review_) return go_on_reviewing();
    if (!review_is_due()) return;
    start_review(tree_->size(), tree_->shared_basis(), [&] { return tree_->any_key(random_); });
  }

  // A refit is the longest piece of work, so a call's upkeep ends once it has caused this many.
  void allow_refits(size_t calls) {
    refits_before_ = tree_->refits();
    refits_allowed_ = 1 + calls / kCallsPerRefit;
  }

  size_t refits_in_call() const { return tree_->refits() - refits_before_; }
  bool may_refit() const { return refits_in_call() < refits_allowed_; }

  // Growth may take a huge page, which costs as much as several refits. So the calls that refit
  // nothing make room for those that do.
  void grow_if_idle() {
    if (refits_in_call() == 0) leaves_.grow_ahead();
  }

  void go_on_reviewing() {
    if (may_refit()) review_->done() ? end_review() : review_->take_step(*shared_);
  }

  void move_keys(size_t moves) {
    for (std::vector<Slot> none; old_ && moves > 0 && may_refit(); --moves) {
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

  void end_review() {
    const std::unique_ptr<Review> review = std::move(review_);
    schedule_.writes = 0;
    const bool worn = ++schedule_.reviews == kMaxReviewsOfATree;
    const bool turned = review->gain() > Review::kWorthwhileGain;
    if (!outgrown() && !worn && !turned) return;
    era_ += turned;
    schedule_ = {std::max(tree_->size() * kGrowth, kFirstReview)};
    refits_allowed_ -= refits_in_call();
    refits_before_ = 0;
    old_ = std::move(tree_);
    tree_ = std::make_unique<Tree>(store_, leaves_, review->best(), old_->tag() ^ 1);
    if (old_->size() == 0) old_.reset();
  }

  const KeyStore& store_;
  const Shape shape_;
  Leaves leaves_;
  std::shared_ptr<SharedBasis> shared_;
  std::unique_ptr<Tree> tree_, old_;
  std::unique_ptr<Review> review_;
  std::unique_ptr<Build> build_;
  Schedule schedule_;
  Random random_;
  size_t refits_before_ = 0, refits_allowed_ = 0, era_ = 0;
  bool incomplete_ = false;
};

}  // namespace ecore::knn::kdtree
