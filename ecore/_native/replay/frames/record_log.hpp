// Byte strings of varying length, named by small indices and freed in any order.
//
// Records are appended to the open segment of one large array, each after an 8-byte header, so
// those written together are read together. When the segment is full the emptiest one is compacted
// and reopened, provided that it is empty or an eighth of the log is dead; otherwise the log grows.
// So the log never exceeds about 1.2 times the most bytes ever live, whatever the sizes and the
// order of freeing, and first-in-first-out use moves nothing.
//
// erase() is O(1). Inserting is O(size) amortised; reserve() invalidates pointers from data().
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/paged_array.hpp"

namespace ecore::replay {

class RecordLog {
 public:
  RecordLog(size_t max_records, size_t max_record_bytes, size_t max_bytes,
            ScratchFolder* folder = nullptr)
      : segment_bytes_(std::max(kMinSegmentBytes, 8 * (sizeof(Header) + max_record_bytes))),
        places_(max_records, Addresses::as_needed),
        bytes_(max_records ? max_bytes + 2 * segment_bytes_ : 0, Addresses::as_needed, folder) {}

  const uint8_t* data(uint32_t index) const { return bytes_.data() + places_[index].offset; }
  size_t size(uint32_t index) const { return places_[index].size; }
  size_t total_size(size_t num_records) const { return live_ - num_records * sizeof(Header); }
  void prefetch_place(uint32_t index) const { prefetch(&places_[index]); }

  bool has_room() const { return bytes_.size() + segment_bytes_ <= bytes_.max_size(); }

  // Makes room for one record of size <= max_record_bytes, with an index below `num_indices`.
  // Throws std::bad_alloc, losing nothing.
  void reserve(size_t num_indices, size_t size) {
    places_.grow(num_indices);
    if (segments_.empty() || segments_[open_].end + sizeof(Header) + size > segment_bytes_) {
      open_another();
    }
  }

  // Requires a reserve() and an unused index.
  void insert(uint32_t index, const uint8_t* record, size_t size) noexcept {
    const size_t cost = sizeof(Header) + size;
    Segment& segment = segments_[open_];
    const size_t start = open_ * segment_bytes_ + segment.end;
    const Header header{index, static_cast<uint32_t>(size)};
    std::memcpy(&bytes_[start], &header, sizeof header);
    std::copy_n(record, size, &bytes_[start] + sizeof header);
    places_[index] = {start + sizeof header, size};
    segment.end += cost;
    segment.live += cost;
    live_ += cost;
  }

  void erase(uint32_t index) noexcept {
    const size_t cost = sizeof(Header) + places_[index].size;
    segments_[(places_[index].offset - sizeof(Header)) / segment_bytes_].live -= cost;
    live_ -= cost;
    places_[index] = {};
  }

  void clear() {
    segments_.clear();
    open_ = live_ = 0;
    places_.clear();
    bytes_.clear();
  }

  size_t nbytes() const { return bytes_.nbytes() + places_.nbytes(); }

 private:
  static constexpr size_t kMinSegmentBytes = size_t{256} << 10;

  struct Header {
    uint32_t index, size;
  };
  struct Place {
    uint64_t offset, size;  // of the record's bytes; offset 0 for an erased one
  };
  struct Segment {
    size_t end, live;  // bytes written, and bytes not erased since, headers included
  };

  void open_another() {
    const auto emptiest = std::min_element(segments_.begin(), segments_.end(),
                                           [](Segment a, Segment b) { return a.live < b.live; });
    const size_t total = segments_.size() * segment_bytes_;
    if (emptiest != segments_.end() && (emptiest->live == 0 || live_ <= total - total / 8)) {
      open_ = emptiest - segments_.begin();
      compact_open();  // frees at least an eighth of a segment, which any record fits
      return;
    }
    bytes_.grow(total + segment_bytes_);
    segments_.push_back({0, 0});
    open_ = segments_.size() - 1;
  }

  void compact_open() noexcept {
    Segment& segment = segments_[open_];
    const size_t start = open_ * segment_bytes_;
    for (size_t from = start, to = start; to < start + segment.live;) {
      Header header;
      std::memcpy(&header, &bytes_[from], sizeof header);
      const size_t cost = sizeof header + header.size;
      Place& place = places_[header.index];
      if (place.offset == from + sizeof header) {  // else erased, and the index perhaps reused
        std::memmove(&bytes_[to], &bytes_[from], cost);
        place.offset = to + sizeof header;
        to += cost;
      }
      from += cost;
    }
    segment.end = segment.live;
  }

  size_t segment_bytes_;
  PagedArray<Place> places_;
  PagedArray<uint8_t> bytes_;
  std::vector<Segment> segments_;
  size_t open_ = 0, live_ = 0;
};

}  // namespace ecore::replay
