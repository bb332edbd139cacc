// The codec for frames of which little changes. Its patch turns one frame (the base) into another.
//
// A patch is a list of 10-byte pieces: a little-endian uint16 step, then 8 bytes of the new frame.
// Starting from position 0, each piece advances the position by its step and is written there.
// Pieces have one size so that decoding has no branch: two loads and a store for each.
//
// This encoding is part of the file format (docs/reference/file-format.md). Encoding is
// O(frame bytes), decoding and checking O(pieces).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/platform.hpp"

namespace ecore::replay::frame_patch {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the codec assumes little-endian words");

constexpr size_t kStepBytes = 2;
constexpr size_t kDataBytes = 8;
constexpr size_t kPieceBytes = kStepBytes + kDataBytes;
constexpr size_t kMaxStep = 0xFFFF;
constexpr size_t kTooMany = SIZE_MAX;

template <typename Word>
Word read(const uint8_t* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// The first position from `at` on where the frames differ, or `size`.
inline size_t next_difference(const uint8_t* a, const uint8_t* b, size_t at, size_t size) {
  const auto difference = [&](size_t i) { return read<uint64_t>(a + i) ^ read<uint64_t>(b + i); };
  while (at + 32 <= size &&
         !(difference(at) | difference(at + 8) | difference(at + 16) | difference(at + 24))) {
    at += 32;
  }
  for (; at + 8 <= size; at += 8) {
    if (const uint64_t bits = difference(at)) return at + lowest_bit(bits) / 8;
  }
  while (at < size && a[at] == b[at]) ++at;
  return at;
}

// About the size of a patch: that of a piece for each aligned run of 8 bytes that has changed.
// It looks at one cache line in five, a number that seldom divides a picture's row.
inline size_t likely_bytes(const uint8_t* base, const uint8_t* frame, size_t size) {
  size_t seen = 0, changed = 0;
  for (size_t line = 0; line + kCacheLine <= size; line += 5 * kCacheLine, seen += kCacheLine) {
    for (size_t at = line; at < line + kCacheLine; at += kDataBytes) {
      changed += read<uint64_t>(base + at) != read<uint64_t>(frame + at);
    }
  }
  return seen == 0 ? 0 : changed * kPieceBytes * size / seen;
}

// Writes the patch from `base` to `frame` and returns its number of pieces, or kTooMany if that
// would be over `max_pieces`. Requires size >= kDataBytes.
inline size_t encode(const uint8_t* base, const uint8_t* frame, size_t size, size_t max_pieces,
                     uint8_t* patch) {
  size_t pieces = 0, position = 0;
  for (size_t change = next_difference(base, frame, 0, size); change < size;
       change = next_difference(base, frame, position + kDataBytes, size)) {
    if (pieces == max_pieces) return kTooMany;
    // A change beyond one step's reach is approached by pieces that rewrite unchanged bytes.
    const size_t target = std::min(change, size - kDataBytes);
    const auto step = static_cast<uint16_t>(std::min(target - position, kMaxStep));
    position += step;
    uint8_t* piece = patch + pieces++ * kPieceBytes;
    std::memcpy(piece, &step, kStepBytes);
    std::memcpy(piece + kStepBytes, frame + position, kDataBytes);
  }
  return pieces;
}

// Requires a patch that encode() made, or that fits() accepts.
inline void apply(const uint8_t* patch, size_t pieces, uint8_t* frame) {
#pragma GCC unroll 4
  for (; pieces; --pieces, patch += kPieceBytes) {
    frame += read<uint16_t>(patch);
    std::memcpy(frame, patch + kStepBytes, kDataBytes);
  }
}

// Whether every piece lies within a frame of `size` bytes. Positions only grow, so the last
// decides.
inline bool fits(const uint8_t* patch, size_t pieces, size_t size) {
  uint64_t position = 0;
  for (size_t i = 0; i < pieces; ++i) position += read<uint16_t>(patch + i * kPieceBytes);
  return position + kDataBytes <= size;
}

}  // namespace ecore::replay::frame_patch
