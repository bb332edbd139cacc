// One keyed LRU table: which key or id each slot holds, its handle, and when it was last used.
//
// Layout: the keys are in a backend's KeyStore; handles, hashes and ids are arrays by slot. A
// handle's bits are, from the top: 0, generation, table, slot. A hole keeps its last handle, with
// the top bit set.
// Invariants: each slot below extent() is live or a hole, and holes are filled before the extent
// grows. So a memory keeps its own columns in plain arrays by slot. A slot's generation rises
// whenever it changes hands, across clear() too. All entries are hashed by id, or all by key.
// A table in which nothing is ever matched has no hashes.
// Complexity: O(dim) to find, insert, evict, remove or move a key; O(1) for the rest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/paged_array.hpp"
#include "episodic/lru_list.hpp"
#include "episodic/slot_hash.hpp"
#include "knn/key_store.hpp"

namespace ecore::episodic {

using knn::KeyStore;
using knn::Room;

inline constexpr int64_t kNoHandle = -1;

class KeyedTable {
 public:
  // A table logs its writes once it has had this many entries.
  static constexpr size_t kLoggedFrom = 512;

  // `prefix` has the table's bits of a handle, and generations start at bit `generation_shift`.
  KeyedTable(KeyStore& store, int64_t prefix, int generation_shift, bool matches)
      : store_(store),
        prefix_(prefix),
        generation_shift_(generation_shift),
        matches_(matches),
        order_(store.capacity()),
        handles_(store.capacity(), Addresses::once_large),
        hashes_(store.capacity(), Addresses::once_large),
        ids_(store.capacity(), Addresses::once_large),
        written_(std::min(store.capacity(), kMaxLoggedWrites)) {}

  size_t size() const { return order_.size(); }
  size_t capacity() const { return store_.capacity(); }
  size_t extent() const { return order_.extent(); }
  bool has_ids() const { return has_ids_; }
  KeyStore& store() { return store_; }

  // The most that extent() can be after so many insertions.
  size_t extent_after(size_t inserts) const {
    return std::clamp(size() + inserts, extent(), capacity());
  }

  // Leaves out the keys, which their backend counts.
  size_t nbytes() const {
    return order_.nbytes() + handles_.nbytes() + hashes_.nbytes() + ids_.nbytes() + hash_.nbytes() +
           written_.nbytes() + live_slots_.capacity() * sizeof(Slot);
  }

  bool live(size_t slot) const { return slot < extent() && handles_[slot] >= 0; }
  const float* key(Slot slot) const { return store_.key(slot); }
  int64_t id(Slot slot) const { return ids_[slot]; }
  int64_t handle(Slot slot) const { return handles_[slot]; }
  const int64_t* handles() const { return handles_.data(); }
  int64_t generation(Slot slot) const { return (handles_[slot] & INT64_MAX) >> generation_shift_; }
  Slot oldest() const { return order_.oldest(); }
  Slot newer(Slot slot) const { return order_.newer(slot); }
  void touch(Slot slot) { order_.touch(slot); }
  // Counts distinct neighbours as used, the nearest last.
  void touch_neighbors(const int64_t* slots, size_t count) { order_.touch_backwards(slots, count); }
  Slot first_hole() const { return order_.first_hole(); }
  Slot next_hole(Slot hole) const { return order_.next_hole(hole); }

  // The live slot that has `rank` live slots below it. Where there are holes, the first call after
  // an insertion or a removal takes O(extent).
  Slot ranked(size_t rank) const {
    if (size() == extent()) return static_cast<Slot>(rank);
    if (live_slots_.empty()) {
      live_slots_.reserve(size());
      for (size_t slot = 0; slot < extent(); ++slot) {
        if (live(slot)) live_slots_.push_back(static_cast<Slot>(slot));
      }
    }
    return live_slots_[rank];
  }

  // The number of live slots below a live one. Its cost is as for ranked().
  size_t rank_of(Slot slot) const {
    if (size() == extent()) return static_cast<size_t>(slot);
    ranked(0);
    return std::lower_bound(live_slots_.begin(), live_slots_.end(), slot) - live_slots_.begin();
  }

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

  // Brings what a search and an insertion need of a short table into the cache.
  void fetch() const {
    constexpr size_t kMaxBytes = 4096;
    if (size() == 0) return;
    const size_t count = std::min((size() + 1) * store_.dim(), kMaxBytes / sizeof(float));
    for (size_t i = 0; i < count; i += kCacheLine / sizeof(float)) prefetch(store_.keys() + i);
    order_.fetch();
    prefetch(handles() + size());
    prefetch(store_.changes());
  }

  // After this, that many insertions and moves cannot fail.
  void reserve(size_t inserts, size_t moves, bool with_ids) {
    const size_t slots = extent_after(inserts);
    store_.reserve(slots, inserts + moves);
    reserve_slots(slots, inserts + (with_ids ? 0 : moves), with_ids);
  }

  // Adds the newest entry: in a hole if there is one, and over the oldest if the table is full.
  // `id` is null for none. This and move_key() need reserve().
  Slot insert(const float* key, const int64_t* id) {
    const Slot slot = take_slot(key, id);
    remember(slot);
    return slot;
  }

  void move_key(Slot slot, const float* to) {
    if (std::memcmp(key(slot), to, store_.dim() * sizeof(float)) == 0) return;
    if (!has_ids()) forget(slot);
    set_key(slot, to);
    if (!has_ids()) remember(slot);
  }

  // If it throws, nothing has changed.
  void remove(Slot slot) {
    store_.remove(slot);
    forget(slot);
    order_.remove(slot);
    handles_[slot] |= INT64_MIN;
    forget_ranks();
  }

  // Gives an empty table the distinct holes that it was saved with, all below `size + count`. The
  // next `size` insertions then fill the other slots, in ascending order.
  void restore_holes(size_t size, const int32_t* holes, const int64_t* generations, size_t count) {
    handles_.grow(size + count);
    hashes_.grow(size + count);
    for (size_t i = count; i-- > 0;) {
      set_generation(holes[i], generations[i]);
      handles_[holes[i]] |= INT64_MIN;
      order_.push_hole(holes[i]);
    }
    for (size_t slot = size + count; slot-- > 0;) {
      if (handles_[slot] < 0) continue;
      handles_[slot] = kNoHandle;  // The generation after this one is 0.
      order_.push_hole(static_cast<Slot>(slot));
    }
  }

  // Readies a table that has no entries, and its index, for this many saved ones.
  void start_restoring(size_t size, bool with_ids) {
    if (size == 0) return;
    store_.reserve(extent_after(size), size);
    reserve_slots(extent_after(size), 1, with_ids);
    store_.await(size);
  }

  // Inserts some of those. If it throws, the table is of no more use.
  void restore(const float* keys, const int64_t* ids, const int64_t* generations, size_t count) {
    constexpr size_t kGroup = 32;  // The hash cells of this many entries are fetched together.
    Slot slots[kGroup];
    for (size_t first = 0; first < count; first += kGroup) {
      const size_t some = std::min(kGroup, count - first);
      for (size_t i = 0, row = first; i < some; ++i, ++row) {
        const Slot slot = slots[i] =
            take_slot(keys + row * store_.dim(), ids ? ids + row : nullptr);
        set_generation(slot, generations[row]);
        if (matches_) hash_.prefetch_cell(hashes_[slot] = hash_of(slot));
      }
      for (size_t i = 0; matches_ && i < some; ++i) {
        hash_.reserve(size(), 1);
        add_to_hash(slots[i]);
      }
    }
  }

  void clear(Room room) {
    for (size_t slot = 0; slot < extent(); ++slot) {
      first_generation_ = std::max(first_generation_, generation(static_cast<Slot>(slot)) + 1);
    }
    forget_ranks();
    order_.clear(room);
    knn::clear_array(handles_, room);
    hashes_.clear();
    ids_.clear();
    hash_.clear();
    store_.clear(room);
  }

  // The generation that an unused slot starts with.
  int64_t first_generation() const { return first_generation_; }
  void set_first_generation(int64_t generation) { first_generation_ = generation; }

  // Generations wrap around rather than make a handle negative.
  void set_generation(Slot slot, int64_t generation) {
    const uint64_t high = static_cast<uint64_t>(generation) << generation_shift_;
    handles_[slot] = static_cast<int64_t>(high & INT64_MAX) | prefix_ | slot;
    largest_handle_ = std::max(largest_handle_, handles_[slot]);
  }

  // The greatest that was ever issued.
  int64_t largest_handle() const { return largest_handle_; }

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

  void reserve_slots(size_t slots, size_t hashed, bool with_ids) {
    order_.reserve(slots);
    handles_.reserve(slots);
    if (!matches_) return;
    hash_.reserve(slots, hashed);
    hashes_.reserve(slots);
    if (with_ids) ids_.reserve(slots);
    if (slots >= kLoggedFrom) written_.grow(logged_writes());
  }

  // All of an insertion but its hashing.
  Slot take_slot(const float* key, const int64_t* id) {
    const Slot slot = size() < capacity() ? take_free_slot() : evict();
    has_ids_ = id != nullptr;
    set_key(slot, key);
    if (id) {
      ids_.grow(extent());
      ids_[slot] = *id;
    }
    return slot;
  }

  Slot take_free_slot() {
    const bool is_hole = first_hole() != kNoSlot;
    const Slot slot = order_.add();
    handles_.grow(extent());
    if (matches_) hashes_.grow(extent());
    set_generation(slot, is_hole ? generation(slot) + 1 : first_generation_);
    forget_ranks();
    return slot;
  }

  void forget_ranks() {
    if (!live_slots_.empty()) live_slots_ = std::vector<Slot>();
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
    if (!written_.empty()) written_[writes_ % logged_writes()] = slot;
    ++writes_;
  }

  uint32_t hash_of(Slot slot) const {
    return has_ids() ? hash_id(id(slot)) : hash_key(key(slot), store_.dim());
  }

  void remember(Slot slot) {
    if (!matches_) return;
    hashes_[slot] = hash_of(slot);
    add_to_hash(slot);
  }

  void add_to_hash(Slot slot) {
    hash_.insert(hashes_[slot], slot, [&](Slot other) { return same_entry(slot, other); });
  }

  void forget(Slot slot) {
    if (!matches_) return;
    hash_.erase(hashes_[slot], slot, [&](Slot other) { return same_entry(slot, other); });
  }

  KeyStore& store_;
  int64_t prefix_;
  int generation_shift_;
  bool matches_;
  int64_t first_generation_ = 0;
  int64_t largest_handle_ = kNoHandle;
  bool has_ids_ = false;
  LruList order_;
  PagedArray<int64_t> handles_;
  PagedArray<uint32_t> hashes_;
  PagedArray<int64_t> ids_;
  SlotHash hash_;
  uint64_t writes_ = 0;
  PagedArray<Slot> written_;
  mutable std::vector<Slot> live_slots_;  // Ascending, or empty until ranked() needs them.
};

}  // namespace ecore::episodic
