// One keyed LRU table: which key or id each slot holds, its handle, and when it was last used.
//
// Layout: the keys are in a backend's KeyStore; handles, hashes and ids are arrays by slot. A
// handle's bits are, from the top: 0, generation, table, slot.
// Invariants: the slots below size() are live, for an eviction reuses its slot at once. So a memory
// keeps its own columns in plain arrays by slot. A slot's generation rises whenever it changes
// hands, across clear() too. All entries are hashed by id, or all by key.
// Complexity: O(dim) to find, insert, evict or move a key; O(1) for the rest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/paged_array.hpp"
#include "episodic/lru_list.hpp"
#include "episodic/slot_hash.hpp"
#include "knn/key_store.hpp"

namespace ecore::episodic {

using knn::KeyStore;

inline constexpr int64_t kNoHandle = -1;

class KeyedTable {
 public:
  // `prefix` has the table's bits of a handle, and generations start at bit `generation_shift`.
  KeyedTable(KeyStore& store, int64_t prefix, int generation_shift)
      : store_(store),
        prefix_(prefix),
        generation_shift_(generation_shift),
        order_(store.capacity()),
        handles_(store.capacity()),
        hashes_(store.capacity()),
        ids_(store.capacity()),
        written_(std::min(store.capacity(), kMaxLoggedWrites)) {}

  size_t size() const { return order_.size(); }
  size_t capacity() const { return store_.capacity(); }
  bool has_ids() const { return !ids_.empty(); }
  KeyStore& store() { return store_; }

  // Leaves out the keys, which their backend counts.
  size_t nbytes() const {
    return order_.nbytes() + handles_.nbytes() + hashes_.nbytes() + ids_.nbytes() + hash_.nbytes() +
           written_.nbytes();
  }

  const float* key(Slot slot) const { return store_.key(slot); }
  int64_t id(Slot slot) const { return ids_[slot]; }
  int64_t handle(Slot slot) const { return handles_[slot]; }
  int64_t generation(Slot slot) const { return handles_[slot] >> generation_shift_; }
  Slot oldest() const { return order_.oldest(); }
  Slot newer(Slot slot) const { return order_.newer(slot); }
  void touch(Slot slot) { order_.touch(slot); }

  // How many keys have been set, and the slot of each of the last logged_writes(), from 0.
  uint64_t writes() const { return writes_; }
  size_t logged_writes() const { return written_.max_size(); }
  Slot written(uint64_t write) const { return written_[write % logged_writes()]; }

  // The lowest slot with an equal key. Only for a table without ids.
  Slot find_key(const float* wanted) const {
    return hash_.find(hash_key(wanted, store_.dim()),
                      [&](Slot slot) { return equal(key(slot), wanted); });
  }

  Slot find_id(int64_t wanted) const {
    return hash_.find(hash_id(wanted), [&](Slot slot) { return id(slot) == wanted; });
  }

  // After this, that many insertions and moves cannot fail.
  void reserve(size_t inserts, size_t moves, bool with_ids) {
    const size_t slots = std::min(size() + inserts, capacity());
    store_.reserve(slots, inserts + moves);
    hash_.reserve(slots, inserts + (with_ids ? 0 : moves));
    order_.reserve(slots);
    handles_.reserve(slots);
    hashes_.reserve(slots);
    if (with_ids) ids_.reserve(slots);
    written_.grow(logged_writes());
  }

  // Adds the newest entry, over the oldest if the table is full. `id` is null for none.
  // This and move_key() need reserve().
  Slot insert(const float* key, const int64_t* id) {
    const Slot slot = size() < capacity() ? append() : evict();
    set_key(slot, key);
    if (id) {
      ids_.grow(size());
      ids_[slot] = *id;
    }
    remember(slot);
    return slot;
  }

  void move_key(Slot slot, const float* to) {
    if (std::memcmp(key(slot), to, store_.dim() * sizeof(float)) == 0) return;
    if (!has_ids()) forget(slot);
    set_key(slot, to);
    if (!has_ids()) remember(slot);
  }

  void clear() {
    for (const int64_t handle : handles_) {
      first_generation_ = std::max(first_generation_, (handle >> generation_shift_) + 1);
    }
    order_.clear();
    handles_.clear();
    hashes_.clear();
    ids_.clear();
    hash_.clear();
    store_.clear();
  }

  // The generation that an unused slot starts with.
  int64_t first_generation() const { return first_generation_; }
  void set_first_generation(int64_t generation) { first_generation_ = generation; }

  // Generations wrap around rather than make a handle negative.
  void set_generation(Slot slot, int64_t generation) {
    const uint64_t high = static_cast<uint64_t>(generation) << generation_shift_;
    handles_[slot] = static_cast<int64_t>(high & INT64_MAX) | prefix_ | slot;
  }

 private:
  static constexpr size_t kMaxLoggedWrites = 1024;

  bool equal(const float* a, const float* b) const {
    int differ = 0;  // No early exit, so that it vectorises: a hash hit is nearly always equal.
    for (size_t i = 0; i < store_.dim(); ++i) differ |= a[i] != b[i];
    return !differ;
  }

  bool same_entry(Slot a, Slot b) const {
    return has_ids() ? id(a) == id(b) : equal(key(a), key(b));
  }

  Slot append() {
    const Slot slot = order_.append();
    handles_.grow(size());
    hashes_.grow(size());
    set_generation(slot, first_generation_);
    return slot;
  }

  Slot evict() {
    const Slot slot = oldest();
    forget(slot);
    set_generation(slot, generation(slot) + 1);
    touch(slot);
    return slot;
  }

  void set_key(Slot slot, const float* key) {
    store_.set(slot, key);
    written_[writes_++ % logged_writes()] = slot;
  }

  void remember(Slot slot) {
    hashes_[slot] = has_ids() ? hash_id(id(slot)) : hash_key(key(slot), store_.dim());
    hash_.insert(hashes_[slot], slot, [&](Slot other) { return same_entry(slot, other); });
  }

  void forget(Slot slot) {
    hash_.erase(hashes_[slot], slot, [&](Slot other) { return same_entry(slot, other); });
  }

  KeyStore& store_;
  int64_t prefix_;
  int generation_shift_;
  int64_t first_generation_ = 0;
  LruList order_;
  PagedArray<int64_t> handles_;
  PagedArray<uint32_t> hashes_;
  PagedArray<int64_t> ids_;
  SlotHash hash_;
  uint64_t writes_ = 0;
  PagedArray<Slot> written_;
};

}  // namespace ecore::episodic
