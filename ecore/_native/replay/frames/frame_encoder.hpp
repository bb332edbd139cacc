// Chooses how a stream's next frame is kept: as a patch on the frame before it, as a patch on the
// whole frame under that one, or whole.
//
//   whole <- head <- patch <- patch ...      Patches on the previous frame are the smallest, but
//   each
//     ^----- head <- patch <- patch ...      lengthens the chain to decode, so chains are cut
//     short.
//
// Heads grow as the scene drifts from their whole frame. A new whole frame is stored once a head
// would cost more than the mean of that frame and its heads so far: the point from which the mean
// would rise. None of these choices is part of the file format.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>

#include "base/paged_array.hpp"
#include "replay/frames/frame_patch.hpp"
#include "replay/frames/frame_pool.hpp"

namespace ecore::replay {

class FrameEncoder {
 public:
  // A stream's heads since its last whole frame. It only steers choices, so any values are safe.
  struct History {
    uint32_t heads = 0, head_bytes = 0;
  };

  explicit FrameEncoder(FramePool& pool)
      : pool_(pool),
        max_bytes_(std::max(pool.max_patch_bytes() / 2, kBookkeepingBytes) - kBookkeepingBytes),
        patch_(max_bytes_) {
    patch_.grow(max_bytes_);
  }

  // Returns a retained id. Needs only the room that FramePool::reserve() makes.
  FrameId add(const uint8_t* frame, FramePool::Decoded previous, History& history) {
    if (previous.id != FramePool::kZeroFrame && max_bytes_ >= frame_patch::kPieceBytes) {
      const FramePool::Chain chain = pool_.chain(previous.id);
      const size_t size = pool_.frame_bytes();
      // A chain is never larger than a frame, which bounds decoding and what one frame can pin.
      if (chain.depth > 0 && chain.depth < kChainLength && chain.bytes < size) {
        if (const FrameId id = try_patch(frame, previous, size - chain.bytes)) return id;
      }
      const size_t mean = (size + history.head_bytes) / (size_t{history.heads} + 1);
      if (const FrameId id = try_patch(frame, {chain.root, pool_.whole(chain.root)}, mean)) {
        ++history.heads;
        history.head_bytes += pool_.chain(id).bytes;
        return id;
      }
    }
    const FrameId id = pool_.add_whole(frame);
    history = {};
    return id;
  }

 private:
  static constexpr size_t kChainLength = 8;
  static constexpr size_t kBookkeepingBytes = 40;  // a patch's table entries and header
  static_assert(kChainLength <= FramePool::kMaxDepth);

  // Returns 0 if the patch would be over `budget` bytes, or there is no memory for it.
  FrameId try_patch(const uint8_t* frame, FramePool::Decoded base, size_t budget) noexcept {
    const size_t max_pieces = std::min(budget, max_bytes_) / frame_patch::kPieceBytes;
    const size_t pieces =
        frame_patch::encode(base.bytes, frame, pool_.frame_bytes(), max_pieces, patch_.data());
    if (pieces == frame_patch::kTooMany) return 0;
    if (pieces == 0) {
      pool_.retain(base.id);
      return base.id;
    }
    try {
      return pool_.add_patch(base.id, patch_.data(), pieces * frame_patch::kPieceBytes);
    } catch (const std::bad_alloc&) {
      return 0;
    }
  }

  FramePool& pool_;
  size_t max_bytes_;  // a patch must save half of the frame to be worth decoding
  PagedArray<uint8_t> patch_;
};

}  // namespace ecore::replay
