// Compares a few spots of a frame with their surroundings, to learn how the view has moved since
// its base, how far apart its rows repeat, and whether it is only noise.
//
// What it finds only steers the encoder. It depends on the two frames alone, so a reloaded buffer
// goes on storing the same bytes. Complexity: O(1), at most 2,300 comparisons of 32 bytes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "replay/frames/residuals/format.hpp"

namespace ecore::replay::residuals {

// A frame as a picture. Its distances count pixels of the given kind, and any values are safe.
struct Picture {
  Pixels pixels = kBytes;
  size_t row = kGroup;
  size_t column = 1;  // more than 1 where several values make what a person calls a pixel

  // A narrow picture looks several rows up, since a group cannot be predicted from itself.
  size_t above() const { return round_up(kGroup, row); }
};

class Survey {
 public:
  Survey(Picture picture, const uint8_t* frame, const uint8_t* base, size_t frame_bytes)
      : row_(picture.row),
        above_(picture.above()),
        column_(picture.column),
        stride_(stride_of(picture.pixels)),
        size_(frame_bytes),
        frame_(frame),
        base_(base) {
    // Multiples of the golden ratio spread evenly over the rows and columns of any picture.
    const uint64_t places = (frame_bytes - kSpotBytes) / stride_ + 1;
    for (uint32_t i = 0; i < kSpots; ++i) {
      spots_[i] = ((i * 0x9E3779B9u) * places >> 32) * stride_;
      still_[i] = error_at(i, base_, 0);
      upright_[i] = error_at(i, frame_, -above_);
    }
  }

  // Whether no spot resembles the base or the row above.
  bool is_noise() const {
    for (size_t i = 0; i < kSpots; ++i) {
      if (std::min(still_[i], upright_[i]) < kNoise) return false;
    }
    return true;
  }

  // Searches along each axis, and then around no shift, the better result, and the sum of both.
  int64_t shift() const {
    Best across{0}, down{0};
    for (int64_t distance = 1; distance <= kReach; ++distance) {
      for (const int64_t signed_distance : {distance, -distance}) {
        consider<kShiftSpots>(base_, signed_distance * column_, still_, across);
        consider<kShiftSpots>(base_, signed_distance * row_, still_, down);
      }
    }
    const bool is_across = across.gain >= down.gain;
    Best best = is_across ? across : down;
    const Point sum{across.offset / column_, down.offset / row_};
    const Point centres[] = {{0, 0}, is_across ? Point{sum.x, 0} : Point{0, sum.y}, sum};
    for (const Point& centre : centres) {
      for (int64_t y = centre.y - 1; y <= centre.y + 1; ++y) {
        for (int64_t x = centre.x - 1; x <= centre.x + 1; ++x) {
          const auto is_near = [&](Point p) {
            return std::abs(x - p.x) < 2 && std::abs(y - p.y) < 2;
          };
          const bool was_tried = x == 0 || y == 0 || std::any_of(centres, &centre, is_near);
          if (!was_tried) consider<kShiftSpots>(base_, y * row_ + x * column_, still_, best);
        }
      }
    }
    return best.offset;
  }

  int64_t repeat() const {
    Best best{-above_};
    consider<kSpots>(frame_, -above_ - column_, upright_, best);
    if (above_ - column_ >= int64_t{kGroup}) {
      consider<kSpots>(frame_, column_ - above_, upright_, best);
    }
    for (int64_t rows = 1; rows < kReach; ++rows) {
      consider<kSpots>(frame_, -above_ - rows * row_, upright_, best);
    }
    return -best.offset;
  }

 private:
  // A shift moves most of the view, so fewer spots find it. Tiles may repeat in only a small part.
  static constexpr size_t kSpots = 32, kShiftSpots = 20;
  static constexpr int64_t kSpotBytes = kGroup, kReach = 16;
  static constexpr int kNoise = 40 * kSpotBytes;  // random bytes differ by 85 on average
  static constexpr int kOutside = 255 * kSpotBytes;

  using Errors = std::array<int, kSpots>;

  struct Point {
    int64_t x, y;
  };

  struct Best {
    int64_t offset;
    int gain = -1, first_gain = -1;  // The error that it saves at all spots, and at the first few.
  };

  int error_at(size_t spot, const uint8_t* reference, int64_t offset) const {
    const int64_t at = spots_[spot] + offset * stride_;
    const bool inside = static_cast<uint64_t>(at) <= static_cast<uint64_t>(size_ - kSpotBytes);
    return inside ? difference(frame_ + spots_[spot], reference + at) : kOutside;
  }

  // Each group chooses its own predictor, so an offset counts only where it beats the plain one.
  // Most offsets are far behind the best after a quarter of the spots, and are given up there.
  template <size_t kCount>
  void consider(const uint8_t* reference, int64_t offset, const Errors& plain, Best& best) const {
    if (std::abs(offset) * stride_ >= size_ || (offset == best.offset && best.gain >= 0)) return;
    const auto gain_at = [&](size_t begin, size_t end) {
      int gain = 0;
      for (size_t i = begin; i < end; ++i) {
        gain += std::max(0, plain[i] - error_at(i, reference, offset));
      }
      return gain;
    };
    const int first_gain = gain_at(0, kCount / 4);
    if (2 * first_gain < best.first_gain) return;
    const int gain = first_gain + gain_at(kCount / 4, kCount);
    if (gain > best.gain) best = {offset, gain, first_gain};
  }

  static int difference(const uint8_t* a, const uint8_t* b) {
    int sum = 0;
#pragma GCC unroll 2  // Unrolled whole, the loop would not be turned into vector instructions.
    for (int64_t i = 0; i < kSpotBytes; ++i) sum += std::abs(a[i] - b[i]);
    return sum;
  }

  int64_t row_, above_, column_, stride_, size_;
  const uint8_t *frame_, *base_;
  int64_t spots_[kSpots];
  Errors still_, upright_;
};

}  // namespace ecore::replay::residuals
