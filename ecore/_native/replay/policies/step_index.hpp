// Keeps the keys of a kNN backend equal to one column of the stored steps.
//
// Layout: the key of the step in slot s is the backend's key s. A step only ever leaves to make way
// for another, whose key overwrites its own, so there is nothing to do for a removal.
// Invariant: the backend's store is current after every row. Its native tree may be up to
// 64 keys behind, and a plug-in any number. Each catches up before it searches.
// Complexity: O(dim) a step, plus the tree's write.
#pragma once

#include <vector>

#include "knn/key_store.hpp"
#include "knn/unit_length.hpp"
#include "replay/buffer.hpp"

namespace ecore::replay {

class StepIndex final : public IndexPolicy {
 public:
  // Gives an empty buffer its index. The store must be empty too, and outlive the buffer's writes.
  static StepIndex* attach(Buffer& buffer, knn::KeyStore& store) {
    const KeyColumn* keys = buffer.checks.key_column();
    require(keys && !buffer.index && buffer.size() == 0 && store.size() == 0 &&
                store.dim() == keys->dim() && store.capacity() == buffer.options.capacity,
            "an index needs an empty buffer, and an empty backend of its size");
    auto* index = new StepIndex(buffer, *keys, store);
    buffer.index.reset(index);
    return index;
  }

  void reserve(const Room& room) override { store_.reserve(room.steps, room.inserts); }
  void clear() override { store_.clear(); }

  void on_insert(Slot slot) override {
    keys_.to_key(buffer_.table.row(slot) + offset_, key_.data());
    if (!keys_.is_valid(key_.data())) {
      // Another thread wrote to the caller's array after it was checked. No tree may see this key.
      store_.remove(slot);
    } else {
      if (keys_.is_cosine()) knn::scale_to_unit_length(key_.data(), key_.size(), key_.data());
      store_.set(slot, key_.data());
    }
    if (store_.change_count() * std::max<size_t>(store_.dim(), 16) >= kCoordinatesPerFlush)
      store_.flush();
  }

  // Indexes the rows in [begin, end) that a loader has put in place.
  void load(size_t begin, size_t end) {
    store_.reserve(end, end - begin);
    if (begin == 0) store_.await(buffer_.size());
    for (size_t slot = begin; slot < end; ++slot) on_insert(slot);
  }

  // Sets the flags of the pinned slots.
  void mark_pinned(uint8_t* flags) const {
    for (size_t rank = 0; rank < buffer_.num_pinned(); ++rank) flags[buffer_.pinned->at(rank)] = 1;
  }

  int64_t next_serial() const { return buffer_.table.next_serial; }

  // Turns a search's (count, k) slots into handles, in place. A signal handler may have changed the
  // buffer since the search began, when next_serial() was `serial`. A slot that has lost the step
  // that was found in it is then dropped, and its row padded.
  void to_handles(int64_t serial, size_t count, size_t k, double* distances, int64_t* found) const {
    const StepTable& table = buffer_.table;
    for (size_t i = 0; i < count * k; ++i) {
      if (size_t(found[i]) < table.size()) prefetch(&table[found[i]]);
    }
    for (size_t row = 0; row < count; ++row, distances += k, found += k) {
      size_t kept = 0;
      for (size_t i = 0; i < k; ++i) {
        const size_t slot = found[i];
        if (slot >= table.size() || table[slot].serial >= serial) continue;
        distances[kept] = distances[i];
        found[kept++] = table.handle(slot);
      }
      std::fill(distances + kept, distances + k, INFINITY);
      std::fill(found + kept, found + k, kNoHandle);
    }
  }

 private:
  // A tree takes keys faster in a batch, while its nodes and its axes stay in the cache.
  // Wide keys make a shorter one, or the add that pays for it would pause.
  static constexpr size_t kCoordinatesPerFlush = 1024;

  StepIndex(const Buffer& buffer, const KeyColumn& keys, knn::KeyStore& store)
      : buffer_(buffer),
        keys_(keys),
        offset_(buffer.columns[keys.column()].offset),
        store_(store),
        key_(keys.dim()) {}

  const Buffer& buffer_;
  const KeyColumn& keys_;
  size_t offset_;
  knn::KeyStore& store_;
  std::vector<float> key_;
};

}  // namespace ecore::replay
