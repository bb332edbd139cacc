// The one host copy of a backend's keys, and the log that lets its index catch up with them.
//
// Layout: float32 rows by slot, a live flag per slot, and the slots changed since the index last
// looked, each once. A removed key's row stays readable. Rows may move as the store grows, until
// they take 32 KB. Writes are O(dim), and after reserve() cannot fail, so a memory may make them in
// the middle of its bookkeeping. A native index catches up in flush(); a Python one reads changes()
// before it searches. Callers check slots and hold the owner's lock.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "base/paged_array.hpp"
#include "knn/distance.hpp"
#include "knn/filter.hpp"
#include "knn/nearest.hpp"

namespace ecore::knn {

// Tied keys must all be scored, which makes an index no faster than a scan. A batch that was sized
// for the index would then keep Ctrl-C waiting, so the index gives it up by throwing this.
struct TooManyTies {
  // About a tenth of a second's worth of keys to score.
  static size_t keys_per_poll(size_t dim) { return (size_t{1} << 28) / (dim + 32); }

  // The most keys that a search for these queries may score. A lone query cannot be split.
  static size_t limit(size_t count, size_t k, size_t dim) {
    return count > 1 ? keys_per_poll(dim) + 4 * k * count : SIZE_MAX;
  }
};

namespace kdtree {
class SharedBasis;
}

// What becomes of a table's memory as it is cleared. One that is refilled at once may keep a
// little.
enum class Room { given_back, kept_if_small };

template <class T>
void clear_array(PagedArray<T>& array, Room room) {
  constexpr size_t kMaxKeptBytes = 16 << 10;
  if (room == Room::given_back || array.nbytes() > kMaxKeptBytes) return array.clear();
  if (array.empty()) return;
  array.clear(1);
  array.pop_back();
}

// A search structure derived from a KeyStore.
class KeyIndex {
 public:
  virtual ~KeyIndex() = default;

  // These distinct slots were inserted, overwritten or removed: the store tells which.
  // If this throws, it is called again with the same slots, and maybe more.
  virtual void update(const int64_t* slots, size_t count) = 0;

  // In place of update(), forgets all keys and starts to index the whole store; or returns false.
  // build_some() then takes a step, and returns whether there are more. Any other call finishes.
  virtual bool start_build() { return false; }
  virtual bool build_some() { return false; }

  // Writes (count, k) exact squared distances and slots, as Nearest::drain does. Needs k >= 1.
  // It returns only slots that the filter allows. It may return keys above the filter's ceiling,
  // but need not look for them. It may throw TooManyTies.
  virtual void search(const float* queries, size_t count, size_t k, double* distances,
                      int64_t* slots, const Filter& filter) = 0;

  // Where its tree looks for the axes of similar keys, and offers its own.
  virtual std::shared_ptr<kdtree::SharedBasis>& shared_basis() = 0;

  // Whether its next search may use the shared basis in a way that changes later results.
  virtual bool must_search_in_order() const { return false; }

  virtual void clear() = 0;
  virtual size_t nbytes() const = 0;
};

class KeyStore {
 public:
  static constexpr size_t kMinBulk = 4096;  // Fewer changes never cause a rebuild.

  KeyStore(size_t capacity, size_t dim)
      : dim_(dim),
        keys_(capacity * dim,
              capacity * dim < kLargeTable ? Addresses::once_large : Addresses::at_once),
        live_(capacity, Addresses::once_large),
        logged_(capacity, Addresses::once_large),
        changes_(capacity, Addresses::once_large) {}

  size_t capacity() const { return live_.max_size(); }
  size_t dim() const { return dim_; }
  size_t size() const { return size_; }
  // One past the highest slot written since the last clear().
  size_t extent() const { return live_.size(); }
  bool live(size_t slot) const { return slot < extent() && live_[slot]; }
  const float* key(size_t slot) const { return &keys_[slot * dim_]; }
  const float* keys() const { return keys_.data(); }
  const uint8_t* live_flags() const { return live_.data(); }

  // The filter for a mask of `length` slots, which must outlive it.
  Filter filter_by(const uint8_t* mask, size_t length) const {
    Filter filter{mask, std::min(length, extent())};
    const uint8_t* live = live_flags();
    // Sums of single bytes vectorise best, and 240 of them cannot overflow.
    for (size_t start = 0; start < filter.length; start += 240) {
      const size_t stop = std::min(filter.length, start + 240);
      uint8_t sum = 0;
      for (size_t slot = start; slot < stop; ++slot) sum += (mask[slot] != 0) & live[slot];
      filter.count += sum;
    }
    return filter;
  }

  size_t nbytes() const {
    return keys_.nbytes() + live_.nbytes() + logged_.nbytes() + changes_.nbytes() +
           (index_ ? index_->nbytes() : 0);
  }

  // After this, `count` writes or removals in the slots below `extent` cannot fail.
  void reserve(size_t extent, size_t count) {
    keys_.reserve(extent * dim_);
    live_.reserve(extent);
    logged_.reserve(extent);
    changes_.reserve(std::min(changes_.size() + count, std::max(extent, this->extent())));
  }

  void set(size_t slot, const float* key) {
    reserve(slot + 1, 1);
    keys_.grow((slot + 1) * dim_);
    live_.grow(slot + 1);
    logged_.grow(slot + 1);
    std::memmove(&keys_[slot * dim_], key, dim_ * sizeof(float));
    size_ += !live_[slot];
    live_[slot] = true;
    log(slot);
  }

  // Does nothing if the slot is empty.
  void remove(size_t slot) {
    if (!live(slot)) return;
    reserve(0, 1);
    live_[slot] = false;
    --size_;
    log(slot);
  }

  void clear(Room room = Room::given_back) {
    if (index_) index_->clear();
    clear_array(keys_, room);
    clear_array(live_, room);
    clear_array(logged_, room);
    clear_array(changes_, room);
    size_ = 0;
    ++clears_;
    index_is_behind_ = false;
    awaited_ = 0;
  }

  // How often clear() has run. When this moves, a Python index must forget all it holds.
  uint64_t clears() const { return clears_; }

  const int64_t* changes() const { return changes_.data(); }
  size_t change_count() const { return changes_.size(); }

  void forget_changes() {
    const bool bulk = changes_.size() > kLongLog;
    while (!changes_.empty()) logged_[changes_.pop_back()] = false;
    if (bulk) changes_.clear();
  }

  // Takes ownership of the index. The store must be empty.
  void attach(KeyIndex* index) { index_.reset(index); }
  bool indexed() const { return index_ != nullptr; }

  // Says that the other store has similar keys of the same width.
  void share_basis_with(KeyStore& other) {
    if (index_ && other.index_) index_->shared_basis() = other.index_->shared_basis();
  }

  // Whether its next search must not run beside those of the stores that share its basis.
  bool must_search_in_order() const { return index_ && index_->must_search_in_order(); }

  // Whether indexing all the keys afresh costs less than following this many changes.
  bool suits_rebuild(size_t changes) const { return changes >= kMinBulk && 3 * changes >= size_; }

  // Whether so many more writes will, and none are awaited yet.
  bool suits_waiting(size_t writes) const {
    return writes >= kMinBulk && 2 * writes >= size_ && awaited_ == 0 && index_;
  }

  // Says that so many writes are coming. If that suits, flush() waits for them all, or for a search
  // or stop_awaiting().
  void await(size_t writes) {
    if (suits_waiting(writes)) awaited_ = writes;
  }

  void stop_awaiting() { awaited_ = 0; }

  // Brings a native index up to date. Writers call it after each batch, so that searches never
  // inherit their work. The keys are safe by now, so a lack of memory does not fail the write: the
  // index is left alone until a search needs it.
  // A rebuild calls poll() now and then. When that returns a negative number, so does this.
  template <class Poll>
  int flush(Poll poll) {
    try {
      return index_is_behind_ || awaited_ > 0 ? 0 : update_index(poll);
    } catch (const std::bad_alloc&) {
      index_is_behind_ = true;
      return 0;
    }
  }

  void flush() {
    flush([] { return 0; });
  }

  // As KeyIndex::search: through the native index, or by a scan if there is none.
  // If ties defeat the index, it goes on in smaller batches and calls poll() between them. When
  // that returns a negative number, so does this, at once.
  template <class Poll>
  int search(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
             const Filter& filter, Poll poll) {
    if (update_index(poll) < 0) return -1;
    for (size_t start = 0, step = count; start < count;) {
      const size_t length = std::min(step, count - start);
      try {
        search_batch(queries + start * dim_, length, k, distances + start * k, slots + start * k,
                     filter);
        filter.trim(length * k, distances + start * k, slots + start * k);
        start += length;
      } catch (const TooManyTies&) {
        step = std::clamp<size_t>(TooManyTies::keys_per_poll(dim_) / size_, 1, length / 2);
      }
      if (start < count && poll() < 0) return -1;
    }
    return 0;
  }

  void search(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
              const Filter& filter = {}) {
    search(queries, count, k, distances, slots, filter, [] { return 0; });
  }

  // As KeyIndex::search, by comparing each query with every allowed key.
  void scan(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
            const Filter& filter) const {
    std::vector<int64_t> listed;
    if (filter.mask) listed = list_allowed(filter);
    const DistanceKernel distance = distance_kernel();
    for_each_query(count, filter.mask ? listed.size() : extent(), [&](size_t row) {
      Nearest nearest(k);
      const auto offer = [&](size_t slot) {
        nearest.offer(distance(queries + row * dim_, key(slot), dim_), slot);
      };
      if (filter.mask) {
        for (const int64_t slot : listed) offer(slot);
      } else {
        for (size_t slot = 0; slot < extent(); ++slot) {
          if (live_[slot]) offer(slot);
        }
      }
      nearest.drain(distances + row * k, slots + row * k);
    });
  }

  // As search(), but among each query's `width` candidates only. These may be any numbers: what
  // is not a live slot is skipped, and so are repeats.
  void rank(const float* queries, size_t count, const int64_t* candidates, size_t width, size_t k,
            double* distances, int64_t* slots) const {
    const DistanceKernel distance = distance_kernel();
    for_each_query(count, width, [&](size_t row) {
      std::vector<int64_t> distinct(candidates + row * width, candidates + (row + 1) * width);
      std::sort(distinct.begin(), distinct.end());
      distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
      for (const int64_t slot : distinct) prefetch_key(slot);
      Nearest nearest(k);
      for (const int64_t slot : distinct) {
        if (live(slot)) nearest.offer(distance(queries + row * dim_, key(slot), dim_), slot);
      }
      nearest.drain(distances + row * k, slots + row * k);
    });
  }

 private:
  // A table of this many coordinates takes its addresses at once, so a lack of them shows early.
  static constexpr size_t kLargeTable = 1 << 22;
  static constexpr size_t kStepsPerPoll = 32;
  static constexpr size_t kLongLog = 1 << 15;       // A longer log gives its memory back.
  static constexpr size_t kWorthThreads = 1 << 17;  // Coordinates; less is done before they wake.

  void search_batch(const float* queries, size_t count, size_t k, double* distances, int64_t* slots,
                    const Filter& filter) {
    update_index([] { return 0; });  // A poll may have written.
    if (index_) return index_->search(queries, count, k, distances, slots, filter);
    scan(queries, count, k, distances, slots, filter);
  }

  std::vector<int64_t> list_allowed(const Filter& filter) const {
    std::vector<int64_t> listed;
    listed.reserve(filter.count);
    for (size_t slot = 0; (slot = filter.next_allowed(slot, extent())) < extent(); ++slot) {
      if (live_[slot]) listed.push_back(static_cast<int64_t>(slot));
    }
    return listed;
  }

  template <class Poll>
  int update_index(Poll poll) {
    if (!index_ || changes_.empty()) return 0;
    const bool builds = suits_rebuild(change_count()) && index_->start_build();
    if (!builds) index_->update(changes(), change_count());
    forget_changes();
    index_is_behind_ = false;
    awaited_ = 0;
    for (size_t steps = 1; builds && index_->build_some(); ++steps) {
      if (steps % kStepsPerPoll == 0 && poll() < 0) return -1;
    }
    return 0;
  }

  template <class Work>
  void for_each_query(size_t count, size_t keys_each, Work work) const {
    if (count * keys_each * dim_ >= kWorthThreads) return parallel_for(count, work);
    for (size_t row = 0; row < count; ++row) work(row);
  }

  // The first lines only: the hardware follows a longer key by itself.
  void prefetch_key(size_t slot) const {
    if (slot >= extent()) return;
    prefetch(&live_[slot]);
    for (size_t i = 0; i < std::min<size_t>(dim_, 64); i += 16) prefetch(key(slot) + i);
  }

  void log(size_t slot) {
    awaited_ -= awaited_ > 0;
    if (!std::exchange(logged_[slot], true)) changes_.push_back(static_cast<int64_t>(slot));
  }

  size_t dim_;
  size_t size_ = 0;
  size_t awaited_ = 0;  // The writes that flush() still waits for.
  uint64_t clears_ = 0;
  bool index_is_behind_ = false;
  PagedArray<float> keys_;
  PagedArray<uint8_t> live_, logged_;
  PagedArray<int64_t> changes_;
  std::unique_ptr<KeyIndex> index_;
};

}  // namespace ecore::knn
