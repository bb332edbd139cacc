// Byte strings of any length, each in one piece, which their holders share by counting references.
//
// Layout: one array of bytes, in memory or in a file, cut into extents. An extent is a blob or a
// gap, and a blob's id is the number of its extent. The extents' records are always in memory, so
// that freeing a blob never reads the disk. Gaps are listed by size, in 16 classes for each power
// of two, and a new blob takes the front of a gap from the first class that is sure to fit it.
// Invariants: the extents tile the bytes below `end_`. A gap lies between two blobs. Id 0 is the
// empty blob, which takes no room and is not counted, so zeroed memory holds valid ids.
// Complexity: O(1), plus the blob's bytes to add it. A blob costs 32 bytes more than its own.
#pragma once

#include <array>
#include <string_view>

#include "base/paged_array.hpp"

namespace ecore {

using BlobId = uint32_t;

class BlobStore {
 public:
  explicit BlobStore(ScratchFolder* folder = nullptr)
      : extents_(UINT32_MAX, Addresses::as_needed),
        bytes_(storage_limit(folder), Addresses::as_needed, folder) {}

  size_t nbytes() const { return extents_.nbytes() + bytes_.nbytes(); }
  // Every id is below this. While nothing has been freed, blobs are numbered 1, 2, 3...
  size_t id_limit() const { return std::max<size_t>(extents_.size(), 1); }
  bool holds(BlobId id) const { return id == 0 || (id < extents_.size() && is_blob(id)); }
  // While this stays the same, an id that was valid still is.
  uint64_t frees() const { return frees_; }

  // The view is valid until the store next changes or reserves.
  std::string_view operator[](BlobId id) const {
    if (id == 0) return {};
    return {&bytes_[extents_[id].start], extents_[id].bytes};
  }
  void prefetch_record(BlobId id) const { prefetch(extents_.data() + id); }

  // After this, adding that many blobs, of that many bytes in all, cannot fail.
  void reserve(size_t blobs, size_t bytes) {
    if (bytes == 0) return;
    reserve_extents(blobs);
    const size_t end = end_ + bytes + blobs * kGrain;
    if (end > bytes_.max_size()) throw std::bad_alloc();
    bytes_.reserve(end);
  }

  // Copies bytes that are not in this store, and returns a blob with one reference. If it throws,
  // nothing has changed.
  BlobId add(std::string_view value) {
    if (value.empty()) return 0;
    const size_t room = round_up(value.size(), kGrain);
    reserve_extents(1);
    BlobId id = find_gap(room);
    if (id != 0) {
      take_front(id, room);
    } else {
      bytes_.grow(end_ + room);
      id = new_extent(std::exchange(end_, end_ + room), last_);
    }
    Extent& blob = extents_[id];
    blob.bytes = value.size(), blob.references = 1, blob.next_gap = kIsBlob;
    value.copy(&bytes_[blob.start], value.size());
    return id;
  }

  // Adds a reference.
  BlobId share(BlobId id) {
    if (id != 0) ++extents_[id].references;
    return id;
  }

  // A reference to `like` if that holds this value, and else to a new blob.
  BlobId add_like(BlobId like, std::string_view value) {
    return (*this)[like] == value ? share(like) : add(value);
  }

  // Makes a holder's id name this value. If it throws, nothing has changed.
  void assign(BlobId& held, std::string_view value) {
    release(std::exchange(held, add_like(held, value)));
  }

  // Drops a reference, and frees the blob if that was its last. It cannot fail.
  void release(BlobId id) {
    if (id == 0 || --extents_[id].references > 0) return;
    ++frees_;
    Extent& gap = extents_[id];
    gap.bytes = round_up(gap.bytes, kGrain), gap.next_gap = 0;
    for (const BlobId neighbour : {gap.before, gap.after}) {
      if (neighbour == 0 || is_blob(neighbour)) continue;
      unlist_gap(neighbour);
      gap.start = std::min(gap.start, extents_[neighbour].start);
      gap.bytes += extents_[neighbour].bytes;
      remove_extent(neighbour);
    }
    if (id != last_) return list_gap(id);
    end_ = gap.start;
    remove_extent(id);
  }

  void clear() {
    extents_.clear();
    bytes_.clear();
    first_gaps_.clear();
    classes_in_use_ = {};
    end_ = last_ = first_spare_ = 0;
    ++frees_;
  }

 private:
  static constexpr size_t kGrain = 8;  // Extents start at multiples of this.
  static constexpr size_t kClassBits = 4, kClasses = 64 << kClassBits;
  static constexpr BlobId kIsBlob = UINT32_MAX;

  struct Extent {
    uint64_t start, bytes;
    BlobId before, after;  // Its neighbours among the bytes, or 0.
    union {
      uint32_t references;  // Of a blob.
      BlobId previous_gap;  // Of a gap, in the list of its class.
    };
    BlobId next_gap;  // kIsBlob in a blob. In a spare record, it is the next spare one.
  };

  bool is_blob(BlobId id) const { return extents_[id].next_gap == kIsBlob; }

  static size_t class_of(uint64_t room) {
    const uint64_t grains = room / kGrain;
    if (grains < (1 << kClassBits)) return grains;
    const size_t shift = bits_for(grains + 1) - 1 - kClassBits;
    return (shift << kClassBits) + (grains >> shift);
  }

  void reserve_extents(size_t count) {
    if (id_limit() + count > extents_.max_size()) throw std::bad_alloc();
    first_gaps_.grow(kClasses);
    extents_.reserve(id_limit() + count);
  }

  // A gap of at least this size, or 0. Trying its own class first lets equal blobs reuse gaps.
  BlobId find_gap(size_t room) const {
    const size_t own = class_of(room), above = own + 1;
    if (first_gaps_[own] != 0 && extents_[first_gaps_[own]].bytes >= room) return first_gaps_[own];
    uint64_t mask = ~uint64_t{0} << above % 64;
    for (size_t word = above / 64; word < classes_in_use_.size(); ++word, mask = ~uint64_t{0}) {
      const uint64_t found = classes_in_use_[word] & mask;
      if (found != 0) return first_gaps_[word * 64 + lowest_bit(found)];
    }
    return 0;
  }

  // Takes a gap off its list, and makes a new gap of all but its first `room` bytes.
  void take_front(BlobId id, size_t room) {
    unlist_gap(id);
    if (extents_[id].bytes == room) return;
    const BlobId rest = new_extent(extents_[id].start + room, id);
    extents_[rest].bytes = extents_[id].bytes - room;
    list_gap(rest);
  }

  void list_gap(BlobId id) {
    Extent& gap = extents_[id];
    const size_t size_class = class_of(gap.bytes);
    gap.previous_gap = 0;
    gap.next_gap = std::exchange(first_gaps_[size_class], id);
    if (gap.next_gap != 0) extents_[gap.next_gap].previous_gap = id;
    classes_in_use_[size_class / 64] |= uint64_t{1} << size_class % 64;
  }

  void unlist_gap(BlobId id) {
    const Extent& gap = extents_[id];
    const size_t size_class = class_of(gap.bytes);
    if (gap.next_gap != 0) extents_[gap.next_gap].previous_gap = gap.previous_gap;
    (gap.previous_gap != 0 ? extents_[gap.previous_gap].next_gap : first_gaps_[size_class]) =
        gap.next_gap;
    if (first_gaps_[size_class] != 0) return;
    classes_in_use_[size_class / 64] &= ~(uint64_t{1} << size_class % 64);
  }

  // Puts a record behind `before`, which is 0 only if there is no extent.
  BlobId new_extent(uint64_t start, BlobId before) {
    const BlobId id = first_spare_ != 0 ? first_spare_ : id_limit();
    extents_.grow(id + size_t{1});
    first_spare_ = extents_[id].next_gap;  // A new record is zeros, which end the list.
    const BlobId after = before != 0 ? std::exchange(extents_[before].after, id) : 0;
    (after != 0 ? extents_[after].before : last_) = id;
    extents_[id] = {start, 0, before, after, {0}, 0};
    return id;
  }

  void remove_extent(BlobId id) {
    Extent& extent = extents_[id];
    if (extent.before != 0) extents_[extent.before].after = extent.after;
    (extent.after != 0 ? extents_[extent.after].before : last_) = extent.before;
    extent.next_gap = std::exchange(first_spare_, id);
  }

  PagedArray<Extent> extents_;  // The first is never used.
  PagedArray<char> bytes_;
  PagedArray<BlobId> first_gaps_{kClasses};
  std::array<uint64_t, kClasses / 64> classes_in_use_{};  // A bit for each class that has a gap.
  size_t end_ = 0;
  BlobId last_ = 0, first_spare_ = 0;
  uint64_t frees_ = 0;
};

// One blob for each slot of a table. A new slot holds the empty one.
class BlobsBySlot {
 public:
  explicit BlobsBySlot(size_t capacity, ScratchFolder* folder = nullptr)
      : ids_(capacity, Addresses::as_needed), store_(folder) {}

  size_t size() const { return ids_.size(); }
  size_t nbytes() const { return ids_.nbytes() + store_.nbytes(); }
  const BlobStore& store() const { return store_; }
  BlobId id(size_t slot) const { return ids_[slot]; }
  std::string_view operator[](size_t slot) const { return store_[ids_[slot]]; }

  void reserve_slots(size_t slots) { ids_.reserve(slots); }
  void resize(size_t slots) { ids_.grow(slots); }
  // After this, that many calls to set(), of that many bytes in all, cannot fail.
  void reserve_bytes(size_t bytes, size_t calls = 1) { store_.reserve(calls, bytes); }
  void set(size_t slot, std::string_view value) { store_.assign(ids_[slot], value); }

  void clear() {
    ids_.clear();
    store_.clear();
  }

 private:
  PagedArray<BlobId> ids_;
  BlobStore store_;
};

}  // namespace ecore
