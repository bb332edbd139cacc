// Reference-counted frames of one size, each kept whole or as a patch on another frame.
//
// Ids:  0 is the all-zero frame and takes no storage;  1 + i is whole frame i, in a fixed-size
// slot; 2^31 + i is patch i, in a RecordLog. A patch is written in either of two codecs, and a
// chain may mix them. A whole frame costs the same with or without compression.
//
// Invariants: a patch holds one reference to its base, which is never frame 0; following bases
// reaches a whole frame within kMaxDepth patches; a frame is freed when its count reaches zero. So
// frames may be released in any order. Which frame to patch on is the caller's choice.
//
// Decoding is one pass over a frame for each patch of residuals, or one copy if there is none, plus
// the chain's pieces. Everything else is O(frame bytes) or less.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>

#include "base/changed_rows.hpp"
#include "base/paged_array.hpp"
#include "replay/frames/frame_patch.hpp"
#include "replay/frames/index_allocator.hpp"
#include "replay/frames/lookahead.hpp"
#include "replay/frames/record_log.hpp"
#include "replay/frames/residuals/decoder.hpp"
#include "replay/step.hpp"

namespace ecore::replay {

using FrameId = uint32_t;

// See frame_patch.hpp and residuals/format.hpp. Files hold these numbers.
enum class Codec : uint32_t { pieces, residuals };

class FramePool {
 public:
  static constexpr FrameId kZeroFrame = 0;
  static constexpr FrameId kFirstPatch = FrameId{1} << 31;
  static constexpr size_t kMaxDepth = 16;  // the file format's limit

  // A frame whose bytes are at hand.
  struct Decoded {
    FrameId id = kZeroFrame;
    const uint8_t* bytes = nullptr;
  };

  // What lies between a frame and the whole frame under it.
  struct Chain {
    FrameId root;
    size_t depth, bytes;
    size_t head_bytes;              // of the patch on the whole frame
    size_t piece_bytes, residuals;  // the bytes in one codec, and the patches in the other
  };

  // `max_frames` bounds the distinct frames that callers hold at once. Each pins at most one whole
  // frame and one chain. That worst case is far beyond the usual one, so addresses are taken as
  // needed, and adding a frame may move the others. With a folder, the frames' bytes go there.
  FramePool(size_t frame_bytes, size_t max_frames, bool with_patches,
            ScratchFolder* folder = nullptr)
      : frame_bytes_(frame_bytes),
        max_whole_(std::min(
            {max_frames, kMaxIndices, storage_limit(folder) / std::max<size_t>(frame_bytes, 1)})),
        max_patches_(with_patches ? std::min(max_whole_ * kMaxDepth, kMaxIndices) : 0),
        whole_slots_(max_whole_),
        whole_refs_(max_whole_, Addresses::as_needed),
        whole_(max_whole_ * frame_bytes, Addresses::as_needed, folder),
        patch_slots_(max_patches_),
        patches_(max_patches_, Addresses::as_needed),
        log_(max_patches_, std::min(frame_bytes, kMaxPatchBytes),
             std::min(kMaxDepth * max_whole_ * frame_bytes, storage_limit(folder)), folder) {}

  static bool is_patch(FrameId id) { return id >= kFirstPatch; }
  size_t frame_bytes() const { return frame_bytes_; }
  size_t max_patch_bytes() const {
    return max_patches_ ? std::min(frame_bytes_, kMaxPatchBytes) : 0;
  }
  size_t size() const { return whole_slots_.used() + patch_slots_.used(); }

  size_t nbytes() const {
    return whole_slots_.size() * (frame_bytes_ + sizeof(uint64_t)) + whole_slots_.nbytes() +
           patch_slots_.size() * sizeof(Patch) + patch_slots_.nbytes() + log_.nbytes();
  }

  // After this, the next `count` add_whole() calls allocate nothing.
  void reserve(size_t count) {
    if (count > whole_slots_.available()) throw std::bad_alloc();
    const size_t slots = whole_slots_.reserve(count);
    whole_refs_.grow(slots);
    whole_.grow(slots * frame_bytes_);
  }

  // The add functions give the caller one reference. They throw std::bad_alloc, changing nothing.
  FrameId add_whole(const uint8_t* frame) {
    reserve(1);
    const uint32_t slot = whole_slots_.take();
    std::memcpy(whole_.data() + slot * frame_bytes_, frame, frame_bytes_);
    whole_refs_[slot] = 1;
    changed_whole.mark(slot);
    return slot + 1;
  }

  // Requires a stored base with a chain shorter than kMaxDepth, and bytes <= max_patch_bytes().
  FrameId add_patch(FrameId base, Codec codec, const uint8_t* patch, size_t bytes) {
    const FrameId id = insert_patch(base, codec, patch, bytes);
    retain(base);
    return id;
  }

  void retain(FrameId id) noexcept {
    if (id != kZeroFrame) ++(is_patch(id) ? patches_[id - kFirstPatch].refs : whole_refs_[id - 1]);
  }

  void release(FrameId id) noexcept {
    while (is_patch(id)) {
      const uint32_t slot = id - kFirstPatch;
      if (--patches_[slot].refs > 0) return;
      id = patches_[slot].base;
      patches_[slot] = {};
      changed_patches.mark(slot);
      log_.erase(slot);
      patch_slots_.free(slot);
    }
    if (id != kZeroFrame && --whole_refs_[id - 1] == 0) whole_slots_.free(id - 1);
  }

  void clear() {
    whole_slots_.clear();
    patch_slots_.clear();
    whole_refs_.clear();
    whole_.clear();
    patches_.clear();
    log_.clear();
    changed_whole.mark_all();
    changed_patches.mark_all();
  }

  Chain chain(FrameId id) const {
    Chain chain{id, 0, 0, 0, 0, 0};
    for (; is_patch(chain.root); chain.root = base_of(chain.root)) {
      ++chain.depth;
      const uint32_t slot = chain.root - kFirstPatch;
      chain.head_bytes = log_.size(slot);
      chain.bytes += log_.size(slot);
      if (patches_[slot].codec == Codec::pieces) {
        chain.piece_bytes += log_.size(slot);
      } else {
        ++chain.residuals;
      }
    }
    return chain;
  }

  const uint8_t* whole(FrameId id) const { return whole_.data() + (id - 1) * frame_bytes_; }

  // Writes the frame to `out`, starting from `known` if that is on its chain. Residuals cannot be
  // applied in place, so a pool with patches needs a `spare` frame to take turns with `out`.
  void decode(FrameId id, Decoded known, uint8_t* out, uint8_t* spare,
              Lookahead& ahead) const noexcept {
    if (id == kZeroFrame) {
      std::memset(out, 0, frame_bytes_);
      return;
    }
    uint32_t slots[kMaxDepth];
    size_t depth = 0, turns = 0;
    if (known.bytes == out) known = {};
    for (; is_patch(id) && id != known.id; id = base_of(id)) {
      slots[depth++] = id - kFirstPatch;
      turns += patches_[id - kFirstPatch].codec == Codec::residuals;
    }
    const uint8_t* frame = id == known.id ? known.bytes : whole(id);
    // The turns are counted down, so that the last one writes to `out`.
    const auto place = [&] { return turns % 2 ? spare : out; };
    if (depth == 0 || patches_[slots[depth - 1]].codec == Codec::pieces) {
      frame = static_cast<uint8_t*>(std::memmove(place(), frame, frame_bytes_));
    }
    while (depth > 0) {
      const uint32_t slot = slots[--depth];
      if (patches_[slot].codec == Codec::pieces) {
        frame_patch::apply(log_.data(slot), log_.size(slot) / frame_patch::kPieceBytes, place());
      } else {
        --turns;
        residuals::decode(log_.data(slot), frame, frame_bytes_, place(), ahead);
        frame = place();
      }
    }
  }

  // The two stages of fetching a frame ahead of decode(): its table entries, then its bytes.
  void prefetch_entry(FrameId id) const noexcept {
    if (!is_patch(id)) return;
    prefetch(&patches_[id - kFirstPatch]);
    log_.prefetch_place(id - kFirstPatch);
  }

  void prefetch_bytes(FrameId id, FrameId known, Lookahead& ahead) const noexcept {
    for_each_part(id, known, [&](const uint8_t* bytes, size_t size) {
      prefetch_start(bytes, size);
      ahead.add(bytes, size);
    });
  }

  // Calls visit(address, bytes) for the stored bytes that decode() reads, and reads none of them.
  template <class Visit>
  void for_each_part(FrameId id, FrameId known, Visit&& visit) const {
    for (; is_patch(id) && id != known; id = base_of(id)) {
      visit(log_.data(id - kFirstPatch), log_.size(id - kFirstPatch));
    }
    if (id != known && id != kZeroFrame) visit(whole(id), frame_bytes_);
  }

  // Saving: both tables by slot. A free whole slot holds stale bytes; a free patch has base 0.
  size_t num_whole_slots() const { return whole_slots_.size(); }
  size_t num_patch_slots() const { return patch_slots_.size(); }
  const uint8_t* whole_slots() const { return whole_.data(); }
  FrameId patch_base(size_t slot) const { return patches_[slot].base; }
  uint32_t patch_codec(size_t slot) const { return static_cast<uint32_t>(patches_[slot].codec); }
  size_t patch_bytes(size_t slot) const { return log_.size(slot); }
  const uint8_t* patch_data(size_t slot) const { return log_.data(slot); }
  size_t all_patch_bytes() const { return log_.total_size(patch_slots_.used()); }
  ChangedRows changed_whole, changed_patches;

  // Loading, into an empty pool: every slot in order, then link_loaded(), adopt() for each outside
  // reference, and drop_unused(). Until then each slot holds one provisional reference. Impossible
  // contents throw std::invalid_argument, after which the pool may only be destroyed.
  void load_whole(const uint8_t* frame) {
    require(whole_slots_.available() > 0, "there are more frames than the buffer can hold");
    add_whole(frame);
  }

  void load_patch(FrameId base, uint32_t number, const uint8_t* patch, size_t bytes) {
    const auto codec = static_cast<Codec>(number);
    require(codec <= Codec::residuals, "a frame patch has an unknown codec");
    require((base == kZeroFrame) == (bytes == 0), "a frame patch lacks its base or its pieces");
    require(bytes <= max_patch_bytes() && bytes % frame_patch::kPieceBytes == 0,
            "a frame patch has an impossible size");
    if (codec == Codec::residuals) {
      require(residuals::is_valid(patch, bytes, frame_bytes_),
              "a frame patch's residuals do not describe its frame");
    } else if (bytes > 0) {
      require(frame_patch::fits(patch, bytes / frame_patch::kPieceBytes, frame_bytes_),
              "a frame patch writes outside its frame");
    }
    require(patch_slots_.available() > 0 && log_.has_room(),
            "there are more frame patches than the buffer can hold");
    insert_patch(base, codec, patch, bytes);
  }

  void link_loaded() {
    for (size_t slot = 0; slot < num_patch_slots(); ++slot) adopt(patch_base(slot));
    for (size_t slot = 0; slot < num_patch_slots(); ++slot) {
      size_t depth = 1;
      for (FrameId id = patch_base(slot); is_patch(id); id = base_of(id)) {
        require(++depth <= kMaxDepth, "a chain of frame patches is circular or too long");
      }
    }
  }

  void adopt(FrameId id) {
    require(is_patch(id) ? id - kFirstPatch < num_patch_slots() && base_of(id) != kZeroFrame
                         : id <= num_whole_slots(),
            "a frame id names no stored frame");
    retain(id);
  }

  void drop_unused() noexcept {
    for (size_t slot = 0; slot < num_patch_slots(); ++slot) release(kFirstPatch + slot);
    for (size_t slot = 0; slot < num_whole_slots(); ++slot) release(1 + slot);
  }

 private:
  static constexpr size_t kMaxIndices = kFirstPatch - 1;
  static constexpr size_t kMaxPatchBytes = size_t{1} << 24;

  struct Patch {
    uint64_t refs;  // a still screen is one frame that every row names, so 32 bits could overflow
    FrameId base;
    Codec codec;
  };

  // The hardware's own prefetcher takes over after the first lines.
  static void prefetch_start(const uint8_t* bytes, size_t size) noexcept {
    for (size_t at = 0; at < std::min<size_t>(size, 512); at += kCacheLine) prefetch(bytes + at);
  }

  FrameId base_of(FrameId id) const { return patches_[id - kFirstPatch].base; }

  FrameId insert_patch(FrameId base, Codec codec, const uint8_t* patch, size_t bytes) {
    if (patch_slots_.available() == 0) throw std::bad_alloc();
    const size_t slots = patch_slots_.reserve(1);
    patches_.grow(slots);
    log_.reserve(slots, bytes);
    const uint32_t slot = patch_slots_.take();
    log_.insert(slot, patch, bytes);
    patches_[slot] = {1, base, codec};
    changed_patches.mark(slot);
    return kFirstPatch + slot;
  }

  size_t frame_bytes_, max_whole_, max_patches_;
  IndexAllocator whole_slots_;
  PagedArray<uint64_t> whole_refs_;
  PagedArray<uint8_t> whole_;
  IndexAllocator patch_slots_;
  PagedArray<Patch> patches_;
  RecordLog log_;
};

}  // namespace ecore::replay
