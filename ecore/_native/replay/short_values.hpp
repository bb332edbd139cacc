// Copies and compares the bytes of one value, where a library call would cost more than that.
//
// A value is covered by pieces of one size, of which the last may overlap the one before. That
// size is chosen once, outside the loop over the rows. The two places of a copy must not overlap.
#pragma once

#include <cstring>
#include <type_traits>

#include "base/platform.hpp"

namespace ecore::replay {

// Longer values are left to the library.
inline constexpr size_t kMaxBytesInPieces = 512;

// How many pieces cover a value. With two or many, it must be at least as long as one.
enum PieceCount { kOnePiece, kTwoPieces, kManyPieces };

template <size_t kPiece, PieceCount kCount>
class Pieces {
 public:
  static constexpr bool kAreFew = kCount != kManyPieces;

  static ECORE_INLINE void copy(uint8_t* to, const uint8_t* from, size_t bytes) {
    for_each(bytes, [&](size_t at) {
      Piece piece;
      std::memcpy(&piece, from + at, kPiece);
      std::memcpy(to + at, &piece, kPiece);
    });
  }

  static ECORE_INLINE bool equal(const uint8_t* a, const uint8_t* b, size_t bytes) {
    if constexpr (kCount == kOnePiece) return std::memcmp(a, b, kPiece) == 0;
    Piece differences{};
    for_each(bytes, [&](size_t at) {
      Piece one, other;
      std::memcpy(&one, a + at, kPiece);
      std::memcpy(&other, b + at, kPiece);
      differences |= one ^ other;
    });
    Word any = 0;
    for (size_t i = 0; i < kPiece / sizeof(Word); ++i) any |= differences[i];
    return any == 0;
  }

 private:
  using Word = std::conditional_t<kPiece == 4, uint32_t, uint64_t>;
  typedef Word Piece __attribute__((vector_size(kPiece)));

  template <class Visit>
  static ECORE_INLINE void for_each(size_t bytes, Visit visit) {
    visit(0);
    for (size_t at = kPiece; kCount == kManyPieces && at + kPiece < bytes; at += kPiece) visit(at);
    if (kCount != kOnePiece) visit(bytes - kPiece);
  }
};

// The same for values of any length.
struct WholeValues {
  static constexpr bool kAreFew = false;

  static void copy(uint8_t* to, const uint8_t* from, size_t bytes) { std::memcpy(to, from, bytes); }
  static bool equal(const uint8_t* a, const uint8_t* b, size_t bytes) {
    return std::memcmp(a, b, bytes) == 0;
  }
};

// Calls use(pieces), with the class that suits values of this many bytes.
template <class Use>
ECORE_INLINE auto with_pieces(size_t bytes, Use use) {
  if (bytes < 4 || bytes > kMaxBytesInPieces) return use(WholeValues());
  if (bytes > 32) return use(Pieces<16, kManyPieces>());
  if (bytes > 16) return use(Pieces<16, kTwoPieces>());
  if (bytes == 16) return use(Pieces<16, kOnePiece>());
  if (bytes >= 8) return use(Pieces<8, kTwoPieces>());
  return bytes == 4 ? use(Pieces<4, kOnePiece>()) : use(Pieces<4, kTwoPieces>());
}

}  // namespace ecore::replay
