// Chooses how a stream's next frame is kept: as a patch on the frame before it, as a patch on the
// whole frame under that one, or whole. It also chooses each patch's codec.
//
//   whole <- head <- patch <- patch ...
//     ^----- head <- patch <- patch ...
//
// Patches on the previous frame are the smallest, but each lengthens the chain to decode, so chains
// are cut short. Heads grow as the scene drifts from their whole frame. A new whole frame is stored
// once a head would cost more than the mean of that frame and its heads so far: the point from
// which the mean would rise.
//
// Pieces decode in the time of their own bytes, and residuals in that of a whole frame. So
// residuals are tried only while the scene is busy: from when large pieces no longer fit, for as
// long as they stay large. None of these choices is part of the file format.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>

#include "base/paged_array.hpp"
#include "replay/frames/frame_patch.hpp"
#include "replay/frames/frame_pool.hpp"
#include "replay/frames/residuals/encoder.hpp"

namespace ecore::replay {

class FrameEncoder {
 public:
  // A stream's heads since its last whole frame. It only steers choices, so any values are safe.
  struct History {
    uint32_t heads = 0, head_bytes = 0;
  };

  // To be worth decoding, pieces must save half of the frame, and residuals a quarter.
  FrameEncoder(FramePool& pool, residuals::Picture picture)
      : pool_(pool),
        max_piece_bytes_(less_bookkeeping(pool.max_patch_bytes() / 2)),
        pieces_(max_piece_bytes_),
        residuals_(picture, pool.frame_bytes(), less_bookkeeping(pool.max_patch_bytes() / 4 * 3)) {
    pieces_.grow(max_piece_bytes_);
  }

  // Returns a retained id. Needs only the room that FramePool::reserve() makes.
  FrameId add(const uint8_t* frame, FramePool::Decoded previous, History& history) {
    if (previous.id != FramePool::kZeroFrame && max_piece_bytes_ >= frame_patch::kPieceBytes) {
      if (const FrameId id = add_patch(frame, previous, history)) return id;
    }
    const FrameId id = pool_.add_whole(frame);
    history = {};
    return id;
  }

 private:
  static constexpr size_t kChainLength = 8;
  static constexpr size_t kBookkeepingBytes = 40;  // a patch's table entries and header
  static_assert(kChainLength <= FramePool::kMaxDepth);

  static size_t less_bookkeeping(size_t bytes) {
    return bytes - std::min(bytes, kBookkeepingBytes);
  }

  struct PieceCost {
    size_t bytes;   // SIZE_MAX if they do not fit.
    bool is_guess;  // If not, pieces_ holds them.
  };

  // Each patch of residuals costs every later frame of its chain a pass to decode. So a third is
  // added only while the chain is under half a frame, which is quick to decode, or its patches take
  // under 65% of the bytes of its head.
  bool may_grow(const FramePool::Chain& chain) const {
    if (chain.depth >= kChainLength) return false;
    if (chain.residuals < 2 || chain.bytes < pool_.frame_bytes() / 2) return true;
    return chain.bytes - chain.head_bytes < (chain.depth - 1) * chain.head_bytes * 65 / 100;
  }

  // Returns 0 if the frame is better kept whole.
  FrameId add_patch(const uint8_t* frame, FramePool::Decoded previous, History& history) noexcept {
    const FramePool::Chain chain = pool_.chain(previous.id);
    const size_t size = pool_.frame_bytes();
    const bool was_busy = chain.residuals > 0;
    PieceCost pieces = cost_of_pieces(frame, previous, was_busy);
    // A chain's pieces never outweigh a frame. Past that, a new head serves better.
    const size_t room = size - std::min(size, chain.piece_bytes);
    const bool busy = pieces.bytes > (was_busy ? size / 6 : std::max(room, size / 4));
    if (chain.depth > 0) {
      if (may_grow(chain)) {
        if (const FrameId id = try_patch(frame, previous, pieces, busy, room)) return id;
      }
      previous = {chain.root, pool_.whole(chain.root)};
      pieces = cost_of_pieces(frame, previous, was_busy);
    }
    const size_t mean = (size + history.head_bytes) / (size_t{history.heads} + 1);
    // A busy scene that pauses for a frame is still far from its whole frame.
    const FrameId id = try_patch(frame, previous, pieces, busy || chain.residuals > 1, mean);
    if (id) {
      ++history.heads;
      history.head_bytes += pool_.chain(id).bytes;
    }
    return id;
  }

  // Writing pieces takes longer than writing residuals, so in a busy scene their size is guessed.
  PieceCost cost_of_pieces(const uint8_t* frame, FramePool::Decoded base, bool was_busy) noexcept {
    const size_t size = pool_.frame_bytes();
    const size_t guess = was_busy ? frame_patch::likely_bytes(base.bytes, frame, size) : 0;
    if (guess <= size / 4) return {write_pieces(frame, base), false};
    return {guess, true};
  }

  // Fills pieces_ and returns their bytes, or SIZE_MAX if they do not fit.
  size_t write_pieces(const uint8_t* frame, FramePool::Decoded base) noexcept {
    using frame_patch::kPieceBytes;
    const size_t pieces = frame_patch::encode(base.bytes, frame, pool_.frame_bytes(),
                                              max_piece_bytes_ / kPieceBytes, pieces_.data());
    return pieces == frame_patch::kTooMany ? SIZE_MAX : pieces * kPieceBytes;
  }

  // Stores pieces, or residuals if the scene is busy and they are a fifth smaller.
  // Returns 0 if the patch would be over `budget` bytes, or there is no memory for it.
  FrameId try_patch(const uint8_t* frame, FramePool::Decoded base, PieceCost pieces, bool busy,
                    size_t budget) noexcept {
    if (pieces.bytes == 0) {
      pool_.retain(base.id);
      return base.id;
    }
    const size_t limit = std::min(budget, pieces.bytes - pieces.bytes / 5);
    try {
      if (const size_t bytes = busy ? residuals_.encode(base.bytes, frame, limit) : 0) {
        return pool_.add_patch(base.id, Codec::residuals, residuals_.record(), bytes);
      }
      const size_t piece_bytes = pieces.is_guess ? write_pieces(frame, base) : pieces.bytes;
      if (piece_bytes > budget) return 0;
      return pool_.add_patch(base.id, Codec::pieces, pieces_.data(), piece_bytes);
    } catch (const std::bad_alloc&) {
      return 0;
    }
  }

  FramePool& pool_;
  size_t max_piece_bytes_;
  PagedArray<uint8_t> pieces_;
  residuals::Encoder residuals_;
};

}  // namespace ecore::replay
