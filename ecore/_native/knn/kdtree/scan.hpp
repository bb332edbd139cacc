// Searches the leaves that a walk reaches, two at a time.
//
// The two visits take turns, so that one works while the other waits for memory. That saves
// about a tenth on tables beyond the cache, and more visits gain nothing.
// Invariant: between calls, at most the older visit is unfinished.
#pragma once

#include <cstddef>
#include <utility>

#include "knn/kdtree/visit.hpp"

namespace ecore::knn::kdtree {

class LeafScan {
 public:
  LeafScan(const KeyStore& store, const Leaves& leaves, size_t k)
      : visits_{{store, leaves, k, shared_}, {store, leaves, k, shared_}} {}

  size_t bytes_read() const { return shared_.bytes_read; }
  size_t keys_scored() const { return shared_.keys_scored; }

  // Takes Visit::start's arguments. The leaf may stay unfinished until the next call, or finish().
  void add(Query& query, LeafId id, float gap, bool cold) {
    newer_->start(query, id, gap, cold);
    while (!older_->done() && !newer_->done()) {
      older_->take_step(*newer_);
      newer_->take_step(*older_);
    }
    if (older_->done()) std::swap(older_, newer_);
    // A query's first leaves tighten its bound the most, so the next ones wait for them.
    if (query.count_leaf() < kFirstLeaves || !query.bounded()) finish();
  }

  void finish() {
    while (!older_->done()) older_->take_step(*newer_);
  }

 private:
  static constexpr size_t kFirstLeaves = 2;

  Visit::Shared shared_;
  Visit visits_[2];
  Visit *older_ = &visits_[0], *newer_ = &visits_[1];
};

}  // namespace ecore::knn::kdtree
