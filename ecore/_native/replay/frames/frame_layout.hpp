// Splitting an observation into its stacked frames, and joining them again.
//
// Whatever its shape, dtype and stack axis, an observation's bytes are [outer][stack][inner], and
// its frames, side by side, are [stack][outer][inner]. (4, 84, 84) on axis 0 is 1 x 4 x 7056, where
// both orders coincide; (84, 84, 4) on the last axis is 7056 x 4 x 1. Both directions are O(bytes).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "replay/frames/residuals/survey.hpp"

namespace ecore::replay {

struct FrameLayout {
  size_t outer, stack, inner;
  residuals::Picture picture{};  // of one frame

  size_t frame_bytes() const { return outer * inner; }
  size_t observation_bytes() const { return frame_bytes() * stack; }
  bool interleaved() const { return outer > 1 && stack > 1; }
};

namespace frame_layout_detail {

// A size given as a template argument (0 = not given) lets the compiler use vector shuffles.
template <bool kJoin, size_t kStack, size_t kInner>
void transpose(FrameLayout layout, const uint8_t* __restrict from, uint8_t* __restrict to) {
  const size_t stack = kStack ? kStack : layout.stack;
  const size_t inner = kInner ? kInner : layout.inner;
  for (size_t i = 0; i < layout.outer; ++i) {
    for (size_t frame = 0; frame < stack; ++frame) {
      const size_t joined = (i * stack + frame) * inner;
      const size_t split = (frame * layout.outer + i) * inner;
      if constexpr (kInner == 1) {
        to[kJoin ? joined : split] = from[kJoin ? split : joined];
      } else {
        std::memcpy(to + (kJoin ? joined : split), from + (kJoin ? split : joined), inner);
      }
    }
  }
}

template <bool kJoin, size_t kInner>
void transpose_by_stack(FrameLayout layout, const uint8_t* from, uint8_t* to) {
  switch (layout.stack) {
    case 2:
      return transpose<kJoin, 2, kInner>(layout, from, to);
    case 3:
      return transpose<kJoin, 3, kInner>(layout, from, to);
    case 4:
      return transpose<kJoin, 4, kInner>(layout, from, to);
    default:
      return transpose<kJoin, 0, kInner>(layout, from, to);
  }
}

template <bool kJoin>
void transpose_by_inner(FrameLayout layout, const uint8_t* from, uint8_t* to) {
  switch (layout.inner) {
    case 1:
      return transpose_by_stack<kJoin, 1>(layout, from, to);  // grey bytes
    case 3:
      return transpose_by_stack<kJoin, 3>(layout, from, to);  // RGB bytes
    case 4:
      return transpose_by_stack<kJoin, 4>(layout, from, to);  // float32, RGBA
    default:
      return transpose<kJoin, 0, 0>(layout, from, to);
  }
}

}  // namespace frame_layout_detail

// In both, the two buffers hold observation_bytes() and do not overlap.
inline void split_frames(FrameLayout layout, const uint8_t* observation, uint8_t* frames) {
  frame_layout_detail::transpose_by_inner<false>(layout, observation, frames);
}

inline void join_frames(FrameLayout layout, const uint8_t* frames, uint8_t* observation) {
  frame_layout_detail::transpose_by_inner<true>(layout, frames, observation);
}

}  // namespace ecore::replay
