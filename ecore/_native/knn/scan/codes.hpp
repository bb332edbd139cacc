// A byte for each coordinate of a small table's keys, and a bound on the error of that.
//
// A key's offset from the table's centre is rounded to whole multiples of a scale of its own. The
// error is measured, as a share of the offset's length, so an outlier blurs no other key.
// The codes are made when a search first needs them, and then follow the writes. Once the table has
// turned over or doubled, they are dropped, and the next search makes them around a fresh centre.
// Complexity: amortised O(dim) a write; O(keys dim) to make them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "base/paged_array.hpp"
#include "knn/key_limit.hpp"
#include "knn/key_store.hpp"
#include "knn/scan/estimates.hpp"
#include "knn/vectors.hpp"

namespace ecore::knn::scan {

class Codes {
 public:
  static constexpr size_t kMaxWidth = 2048;  // Coordinates of 1e17 cannot overflow a float32 sum.

  // The store's extent must be at most `most_slots` whenever they are made or updated.
  Codes(const KeyStore& store, size_t most_slots)
      : store_(store),
        sizes_(blocks_for(std::min(most_slots, store.capacity())), Addresses::once_large),
        quads_(sizes_.max_size() * quads_each(), Addresses::once_large) {}

  size_t nbytes() const {
    return quads_.nbytes() + sizes_.nbytes() + centre_.capacity() * sizeof(float);
  }
  bool are_made() const { return writes_left_ > 0; }

  void clear() {
    writes_left_ = 0;
    quads_.clear();
    sizes_.clear();
    centre_ = std::vector<float>();
  }

  // As KeyIndex::update.
  void update(const int64_t* slots, size_t count) {
    const size_t left = std::exchange(writes_left_, 0);
    if (count >= left) return;
    make_room();
    for (size_t i = 0; i < count; ++i) write(static_cast<size_t>(slots[i]));
    writes_left_ = left - count;
  }

  // The methods below need this to be called first, on a store that holds a key.
  void make() {
    if (are_made()) return;
    make_room();
    find_centre();
    squared_share_ = 0;
    for (size_t slot = 0; slot < store_.extent(); ++slot) write(slot);
    writes_left_ = store_.size();
  }

  Blocks blocks() const { return {quads_.data(), sizes_.data(), sizes_.size(), quads_each()}; }

  // Writes the codes of a key or a query, and zeros up to a multiple of 16.
  Coded encode(const float* key, int8_t* codes) const {
    alignas(kCacheLine) float offsets[kMaxWidth];
    Coded coded{codes, 0, 0, 0, 0};
    with_vectors([&](auto level) ECORE_VECTORISED {
      const size_t dim = store_.dim(), padded = round_up(dim, 16);
      const float* centre = centre_.data();
      std::fill_n(offsets + padded - 16, 16, 0.0f);
      int32_t largest_bits = 0;  // Floats that have no sign are in the order of their bits.
      for (size_t i = 0; i < dim; ++i) {
        const float size = std::abs(offsets[i] = key[i] - centre[i]);
        int32_t bits;
        std::memcpy(&bits, &size, sizeof bits);
        largest_bits = std::max(largest_bits, bits);
      }
      float largest;
      std::memcpy(&largest, &largest_bits, sizeof largest);
      round_offsets<Vector<decltype(level), float>>(offsets, padded, largest, codes, coded);
    });
    return coded;
  }

  // The greatest estimate of any key that is as near as one with this estimate.
  double widened(const Coded& query, double estimate) const {
    const Margin margin = margin_for(query);
    const double distance =
        (std::sqrt(std::max(estimate, 0.0)) + margin.fixed) / (1 - margin.share);
    return margin.above(distance);
  }

  // The greatest estimate of any key within this squared distance.
  double most_within(const Coded& query, double squared) const {
    return margin_for(query).above(std::sqrt(squared));
  }

 private:
  // A shorter offset counts as zero, which keeps scales and errors clear of underflow.
  static constexpr float kTiny = 0x1p-50f;

  // The root of an estimate is within `fixed + share d` of the true distance d.
  struct Margin {
    double fixed, share;

    double above(double distance) const {
      const double root = distance * (1 + share) + fixed;
      return root * root;
    }
  };

  // With q and x for the offsets, the two roundings move a distance by at most the query's error
  // and s |x|, where s is the greatest share measured, and |x| <= |q| + d. No share can pass
  // sqrt(kMaxWidth) / 254, which is below a fifth. An estimate's float32 arithmetic is off by under
  // 2^-21 (|q| + |x|)^2, and its root by the root of that. What 2^-10 has to spare covers the
  // rounding in the offsets, in the measured errors and in the final limit.
  Margin margin_for(const Coded& query) const {
    const double share = std::sqrt(double{squared_share_});
    const double error = std::sqrt(double{query.error});
    const double length = std::sqrt(double{query.norm}) + error;
    const double of_keys = share * (1 + share / (1 - share)) + 0x1p-10;
    return {error + (of_keys + 0x1p-10) * length + 256 * kTiny, of_keys};
  }

  static size_t blocks_for(size_t slots) { return (slots + kBlockKeys - 1) / kBlockKeys; }
  size_t quads_each() const { return (store_.dim() + kQuadAxes - 1) / kQuadAxes; }

  template <class Floats>
  static ECORE_INLINE void round_offsets(float* __restrict offsets, size_t padded, float largest,
                                         int8_t* __restrict codes, Coded& coded) {
    // Only a key that another thread spoils as it is copied can be too large, or NaN.
    if (!(largest >= kTiny && largest <= 4 * kKeyLimit)) {
      std::fill_n(codes, padded, int8_t{0});
      return;
    }
    constexpr float kNoFraction = 0x1.8p23f;
    constexpr size_t kEach = sizeof(Floats) / sizeof(float);
    const float inverse = 127 / largest, scale = largest * (1.0f / 127);
    Floats errors{};
    for (size_t i = 0; i < padded; i += kEach) {
      Floats steps;
      std::memcpy(&steps, offsets + i, sizeof steps);
      steps *= inverse;
      const Floats whole = (steps + kNoFraction) - kNoFraction;
      errors += (steps - whole) * (steps - whole);
      std::memcpy(offsets + i, &whole, sizeof whole);
    }
    int32_t sum = 0, squares = 0;
    for (size_t i = 0; i < padded; ++i) {
      const auto code = static_cast<int32_t>(offsets[i]);
      codes[i] = static_cast<int8_t>(code);
      sum += code;
      squares += code * code;
    }
    float lanes[kEach];
    std::memcpy(lanes, &errors, sizeof lanes);
    kdtree::Float4 four{};
    for (size_t i = 0; i < kEach; i += 4) four += kdtree::load4(lanes + i);
    coded = {codes, sum, scale, scale * static_cast<float>(squares) * scale,
             scale * kdtree::sum4(four) * scale};
  }

  void make_room() {
    const size_t blocks = blocks_for(store_.extent());
    quads_.grow(blocks * quads_each());
    while (sizes_.size() < blocks) {
      sizes_.push_back({});
      std::fill_n(sizes_.back().norms, kBlockKeys, HUGE_VALF);
    }
  }

  // The middle one of the means of three samples, on each axis, so that an outlier cannot drag it.
  void find_centre() {
    const size_t dim = store_.dim(), step = 1 + store_.size() / 96;
    std::vector<float> means(3 * dim);
    size_t counts[3] = {};
    for (size_t slot = 0, seen = 0; slot < store_.extent(); ++slot) {
      if (!store_.live(slot) || seen++ % step) continue;
      const size_t sample = seen / step % 3;
      ++counts[sample];
      for (size_t i = 0; i < dim; ++i) means[sample * dim + i] += store_.key(slot)[i];
    }
    for (size_t i = 0; i < 3 * dim; ++i) means[i] /= std::max<size_t>(counts[i / dim], 1);
    centre_.resize(dim);
    for (size_t i = 0; i < dim; ++i)
      centre_[i] = kdtree::median(means[i], means[dim + i], means[2 * dim + i]);
  }

  void write(size_t slot) {
    const size_t block = slot / kBlockKeys, place = slot % kBlockKeys, count = quads_each();
    sizes_[block].norms[place] = HUGE_VALF;
    sizes_[block].scales[place] = 0;
    if (!store_.live(slot)) return;
    alignas(kCacheLine) int8_t codes[kMaxWidth];
    const Coded key = encode(store_.key(slot), codes);
    Quad* quads = &quads_[block * count];
    for (size_t i = 0; i < count; ++i)
      std::memcpy(quads[i].codes + place * kQuadAxes, codes + i * kQuadAxes, kQuadAxes);
    sizes_[block].norms[place] = key.norm;
    sizes_[block].scales[place] = key.scale;
    if (key.error > squared_share_ * key.norm) squared_share_ = key.error / key.norm;
  }

  const KeyStore& store_;
  PagedArray<Sizes> sizes_;
  PagedArray<Quad> quads_;
  std::vector<float> centre_;
  float squared_share_ = 0;  // The greatest of any key's error over its norm, since make().
  size_t writes_left_ = 0;   // Before the codes are dropped. At 0 there are none.
};

}  // namespace ecore::knn::scan
