// The index of a store that a tree and a device both search, each catching up only when it is used.
//
// Layout: the tree, and for each of the two the slots that changed since it last looked. The tree
// follows the writes at once while it answers the calls. The device's list is kept only from its
// first upload on, so an unused device costs a write nothing.
// Invariant: a slot whose key the tree or the device holds wrongly is on that one's list.
// Complexity: O(1) a write for a route that is not in use.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "knn/key_store.hpp"
#include "knn/routing/chooser.hpp"

namespace ecore::knn::routing {

template <class Step>
double seconds_for(Step step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Distinct slots, in the order of their first change.
class Backlog {
 public:
  // If this throws, calling it again with the same slots completes it.
  void add(const int64_t* slots, size_t count, size_t extent) {
    if (listed_.size() < extent) listed_.resize(extent);
    for (const int64_t* slot = slots; slot < slots + count; ++slot) {
      if (listed_[*slot]) continue;
      slots_.push_back(*slot);
      listed_[*slot] = true;
    }
  }

  void forget() {
    for (const int64_t slot : slots_) listed_[slot] = false;
    slots_.clear();
    if (slots_.capacity() > kLongList) std::vector<int64_t>().swap(slots_);
  }

  const int64_t* slots() const { return slots_.data(); }
  size_t size() const { return slots_.size(); }
  size_t nbytes() const { return slots_.capacity() * sizeof(int64_t) + listed_.capacity() / 8; }

 private:
  static constexpr size_t kLongList = 1 << 15;  // A longer list gives its memory back.

  std::vector<int64_t> slots_;
  std::vector<bool> listed_;
};

class RoutedIndex final : public KeyIndex {
 public:
  RoutedIndex(const KeyStore& store, std::unique_ptr<KeyIndex> tree,
              std::shared_ptr<Chooser> chooser)
      : store_(store), tree_(std::move(tree)), chooser_(std::move(chooser)) {}

  void update(const int64_t* slots, size_t count) override {
    if (mirrored_) for_device_.add(slots, count, store_.extent());
    if (chooser_->tree_in_use() && for_tree_.size() == 0) {
      update_tree(slots, count);
    } else {
      for_tree_.add(slots, count, store_.extent());
    }
    chooser_->note_writes(count);
  }

  void search(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
              const Filter& filter) override {
    catch_up_tree();
    tree_->search(queries, count, k, distances, slots, filter);
  }

  std::shared_ptr<kdtree::SharedBasis>& shared_basis() override { return tree_->shared_basis(); }

  void clear() override {
    tree_->clear();
    for_tree_ = Backlog();
    set_mirrored(false);
  }

  size_t nbytes() const override {
    return tree_->nbytes() + for_tree_.nbytes() + for_device_.nbytes();
  }

  // The store must be flushed. The tree takes its whole list at once, as it cannot refit a leaf
  // that still holds outdated keys.
  void catch_up_tree() {
    if (for_tree_.size() == 0) return;
    update_tree(for_tree_.slots(), for_tree_.size());
    for_tree_.forget();
  }

  size_t tree_behind() const { return for_tree_.size(); }
  size_t device_behind() const { return mirrored_ ? for_device_.size() : store_.size(); }
  const Backlog& device_backlog() const { return for_device_; }

  // Says that the device now has every key, or that it has none.
  void set_mirrored(bool mirrored) {
    mirrored_ = mirrored;
    for_device_.forget();
  }

 private:
  void update_tree(const int64_t* slots, size_t count) {
    chooser_->tree_updated(count, seconds_for([&] { tree_->update(slots, count); }));
  }

  const KeyStore& store_;
  std::unique_ptr<KeyIndex> tree_;
  std::shared_ptr<Chooser> chooser_;
  Backlog for_tree_, for_device_;
  bool mirrored_ = false;
};

}  // namespace ecore::knn::routing
