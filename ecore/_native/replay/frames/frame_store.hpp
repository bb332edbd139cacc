// The observations of one Frames field: `stack` frame ids each, with every frame stored once.
//
// Each stream (environment) keeps its last observation, as ids that it retains and as bytes. A new
// observation's frames are compared with those and with each other, and only the unmatched ones
// enter the pool. Matching is by content alone, so any padding or stacking order is stored exactly.
//
// Storing and reading are O(observation bytes). Functions that throw change nothing. The owner
// locks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "base/paged_array.hpp"
#include "replay/frames/frame_encoder.hpp"
#include "replay/frames/frame_layout.hpp"
#include "replay/frames/frame_pool.hpp"
#include "replay/frames/lookahead.hpp"

namespace ecore::replay {

class FrameStore {
 public:
  struct Read {
    const FrameId* ids;  // nullptr reads zeros
    uint8_t* out;
  };

  // `max_observations` bounds the id sets that the owner holds at once.
  FrameStore(FrameLayout layout, bool compress, size_t streams, size_t max_observations,
             ScratchFolder* folder = nullptr)
      : layout_(layout),
        num_streams_(streams),
        pool_(layout.frame_bytes(), checked_product(max_observations + streams + 1, layout.stack),
              compress, folder),
        encoder_(pool_, layout.picture),
        streams_(streams),
        last_ids_(checked_product(streams, layout.stack)),
        last_frames_(checked_product(streams, layout.observation_bytes())),
        scratch_(checked_product(2, layout.observation_bytes()) + spare_bytes()) {
    streams_.grow(streams);
    last_ids_.grow(streams * layout.stack);
    last_frames_.grow(streams * layout.observation_bytes());
    scratch_.grow(scratch_.max_size());
  }

  FrameStore(const FrameStore&) = delete;
  FrameStore& operator=(const FrameStore&) = delete;

  const FrameLayout& layout() const { return layout_; }
  size_t frames() const { return pool_.size(); }
  size_t nbytes() const { return pool_.nbytes() + num_cached_ * layout_.observation_bytes(); }

  // After this, storing that many observations cannot throw.
  void reserve(size_t observations) { pool_.reserve(checked_product(observations, layout_.stack)); }

  // Whether `observation` equals the last one stored on this stream.
  bool continues(size_t stream, const uint8_t* observation) noexcept {
    return streams_[stream].started &&
           std::memcmp(last_frames(stream), split(observation), layout_.observation_bytes()) == 0;
  }

  // This and the two store functions write `stack` ids, retained for the caller.
  void repeat(size_t stream, FrameId* ids) noexcept {
    std::copy_n(last_ids(stream), layout_.stack, ids);
    retain(ids);
  }

  void store(size_t stream, const uint8_t* observation, FrameId* ids) {
    const uint8_t* frames = split(observation);
    uint8_t* cached = last_frames(stream);
    store_frames(frames, {last_ids(stream), cached}, streams_[stream].history, ids);
    retain(ids);
    release(last_ids(stream));
    std::copy_n(ids, layout_.stack, last_ids(stream));
    std::memcpy(cached, frames, layout_.observation_bytes());
    streams_[stream].started = true;
  }

  // Stores outside any stream, sharing frames with `like` (nullptr for none), which is not `ids`.
  void store_like(const FrameId* like, const uint8_t* observation, FrameId* ids) {
    FrameEncoder::History history;
    if (like) decode_alone(like, scratch(1));
    store_frames(split(observation), {like, scratch(1)}, history, ids);
  }

  void retain(const FrameId* ids) noexcept {
    for (size_t i = 0; i < layout_.stack; ++i) pool_.retain(ids[i]);
  }

  void release(const FrameId* ids) noexcept {
    for (size_t i = 0; i < layout_.stack; ++i) pool_.release(ids[i]);
  }

  // A given or a stored observation, frame after frame. Each is valid until the next of its kind.
  const uint8_t* in_frame_order(const uint8_t* observation) noexcept { return split(observation); }
  const uint8_t* in_frame_order(const FrameId* ids) noexcept {
    decode_alone(ids, scratch(1));
    return scratch(1);
  }

  bool equals(const FrameId* ids, const uint8_t* observation) noexcept {
    const uint8_t* stored = in_frame_order(ids);
    return std::memcmp(stored, split(observation), layout_.observation_bytes()) == 0;
  }

  void clear() {
    pool_.clear();
    std::fill_n(streams_.data(), num_streams_, Stream{});
    std::fill_n(last_ids_.data(), num_streams_ * layout_.stack, FramePool::kZeroFrame);
    num_cached_ = 0;
  }

  // Each read starts from the frames of the one before, so put overlapping observations together.
  // Several threads may gather at once, so each call has its own scratch space, which may fail.
  void gather(const Read* reads, size_t count) const {
    const size_t size = layout_.observation_bytes();
    const size_t split_bytes = layout_.interleaved() ? 2 * size : 0;
    const size_t own_bytes = split_bytes + spare_bytes();
    const std::unique_ptr<uint8_t[]> own(own_bytes ? new uint8_t[own_bytes] : nullptr);
    Lookahead ahead;
    Stack previous;
    const uint8_t* joined = nullptr;  // the output that holds `previous`
    size_t decoded = 0;
    for (size_t i = 0; i < count; ++i) {
      if (i + 2 * kLookAhead < count) prefetch_entries(reads[i + 2 * kLookAhead].ids);
      if (i + kLookAhead < count) {
        prefetch_bytes(reads[i + kLookAhead].ids, reads[i + kLookAhead - 1].ids, ahead);
      }
      const Read read = reads[i];
      if (!read.ids) {
        std::memset(read.out, 0, size);
      } else if (previous.ids && std::equal(read.ids, read.ids + layout_.stack, previous.ids)) {
        std::memmove(read.out, joined, size);  // in a sequence, each obs is the last next_obs
      } else {
        uint8_t* frames = split_bytes ? &own[decoded++ % 2 * size] : read.out;
        decode(read.ids, previous, frames, own.get() + split_bytes, ahead);
        if (split_bytes) join_frames(layout_, frames, read.out);
        previous = {read.ids, frames};
        joined = read.out;
      }
    }
  }

  // Calls visit(address, bytes) for the stored bytes of an observation, and reads none of them.
  template <class Visit>
  void for_each_part(const FrameId* ids, Visit&& visit) const {
    for (size_t i = 0; i < layout_.stack; ++i) {
      pool_.for_each_part(ids[i], i > 0 ? ids[i - 1] : FramePool::kZeroFrame, visit);
    }
  }

  // Saving and loading. A stream's state is a row of words: started, two words of the encoder's
  // history, and the ids of its last observation. Load the pool and the streams, adopt() every id
  // set held outside, then finish_load(). These throw std::invalid_argument on impossible contents,
  // after which the store may only be destroyed.
  FramePool& pool() { return pool_; }
  size_t num_streams() const { return num_streams_; }
  size_t stream_words() const { return 3 + layout_.stack; }

  void save_stream(size_t stream, uint32_t* words) noexcept {
    words[0] = streams_[stream].started;
    words[1] = streams_[stream].history.heads;
    words[2] = streams_[stream].history.head_bytes;
    std::copy_n(last_ids(stream), layout_.stack, words + 3);
  }

  void load_stream(size_t stream, const uint32_t* words) {
    adopt(words + 3);
    streams_[stream] = {{words[1], words[2]}, words[0] != 0, false};
    std::copy_n(words + 3, layout_.stack, last_ids(stream));
  }

  void adopt(const FrameId* ids) {
    for (size_t i = 0; i < layout_.stack; ++i) pool_.adopt(ids[i]);
  }

  void finish_load() { pool_.drop_unused(); }

 private:
  static constexpr size_t kLookAhead = 2;   // reads
  static constexpr size_t kMatchReach = 8;  // frames; bounds the comparisons in a very tall stack

  struct Stream {
    FrameEncoder::History history;
    bool started = false;
    bool cached = false;  // whether last_frames_ holds the bytes of last_ids_
  };

  // An observation with its frames side by side. Null ids mean that there is none.
  struct Stack {
    const FrameId* ids = nullptr;
    const uint8_t* frames = nullptr;
  };

  size_t spare_bytes() const { return pool_.max_patch_bytes() ? layout_.frame_bytes() : 0; }
  uint8_t* scratch(size_t which) { return scratch_.data() + which * layout_.observation_bytes(); }
  FrameId* last_ids(size_t stream) { return last_ids_.data() + stream * layout_.stack; }

  FramePool::Decoded frame(Stack stack, size_t i) const {
    return {stack.ids[i], stack.frames + i * layout_.frame_bytes()};
  }

  // Decoded on first use, so that a small file cannot make loading touch much memory.
  uint8_t* last_frames(size_t stream) noexcept {
    uint8_t* frames = last_frames_.data() + stream * layout_.observation_bytes();
    if (!streams_[stream].cached) {
      decode_alone(last_ids(stream), frames);
      streams_[stream].cached = true;
      ++num_cached_;
    }
    return frames;
  }

  const uint8_t* split(const uint8_t* observation) noexcept {
    if (!layout_.interleaved()) return observation;
    split_frames(layout_, observation, scratch(0));
    return scratch(0);
  }

  bool is_zero(const uint8_t* bytes) const {
    const size_t size = layout_.frame_bytes();
    return size == 0 || (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, size - 1) == 0);
  }

  // The id of a frame equal to frame i of `next`, among `last` and the frames before i; else 0.
  FrameId find(Stack next, size_t i, Stack last) const {
    const uint8_t* bytes = next.frames + i * layout_.frame_bytes();
    const auto matches = [&](Stack stack, size_t j) {
      return stack.ids[j] != FramePool::kZeroFrame &&
             std::memcmp(frame(stack, j).bytes, bytes, layout_.frame_bytes()) == 0;
    };
    const size_t low = i - std::min(i, kMatchReach);
    if (last.ids) {
      const size_t high = std::min(layout_.stack, i + 1 + kMatchReach);
      for (size_t j = i + 1; j < high; ++j) {  // the stack has usually slid by one
        if (matches(last, j)) return last.ids[j];
      }
      for (size_t j = i + 1; j-- > low;) {
        if (matches(last, j)) return last.ids[j];
      }
    }
    for (size_t j = i; j-- > low;) {
      const bool compared = last.ids && j + 1 < layout_.stack && next.ids[j] == last.ids[j + 1];
      if (!compared && matches(next, j)) return next.ids[j];
    }
    return FramePool::kZeroFrame;
  }

  // The frame that frame i most likely resembles: the one that had its place, else its neighbour.
  FramePool::Decoded likeness(Stack next, size_t i, Stack last) const {
    if (last.ids && last.ids[i] != FramePool::kZeroFrame) return frame(last, i);
    return i > 0 ? frame(next, i - 1) : FramePool::Decoded{};
  }

  void store_frames(const uint8_t* frames, Stack last, FrameEncoder::History& history,
                    FrameId* ids) {
    const Stack next{ids, frames};
    const FrameEncoder::History before = history;
    size_t i = 0;
    try {
      for (; i < layout_.stack; ++i) {
        const uint8_t* bytes = frames + i * layout_.frame_bytes();
        ids[i] = find(next, i, last);
        if (ids[i] != FramePool::kZeroFrame) {
          pool_.retain(ids[i]);
        } else if (!is_zero(bytes)) {
          ids[i] = encoder_.add(bytes, likeness(next, i, last), history);
        }
      }
    } catch (...) {
      while (i > 0) pool_.release(ids[--i]);
      std::fill_n(ids, layout_.stack, FramePool::kZeroFrame);
      history = before;
      throw;
    }
  }

  // Writes the frames side by side. `previous` is already decoded, and may save work.
  void decode(const FrameId* ids, Stack previous, uint8_t* frames, uint8_t* spare,
              Lookahead& ahead) const noexcept {
    const size_t stack = layout_.stack, slid = previous.ids ? slide(previous.ids, ids) : stack;
    FramePool::Decoded known = previous.ids ? frame(previous, stack - 1) : FramePool::Decoded{};
    for (size_t i = 0; i < stack; ++i) {
      if (i + slid < stack && previous.ids[i + slid] == ids[i]) known = frame(previous, i + slid);
      pool_.decode(ids[i], known, frames + i * layout_.frame_bytes(), spare, ahead);
      known = frame({ids, frames}, i);
    }
  }

  void decode_alone(const FrameId* ids, uint8_t* frames) noexcept {
    Lookahead nothing;
    decode(ids, {}, frames, scratch(2), nothing);
  }

  // How far the stack seems to have slid since `previous`, or its height if they share nothing.
  size_t slide(const FrameId* previous, const FrameId* ids) const noexcept {
    return std::find(previous + 1, previous + layout_.stack, ids[0]) - previous;
  }

  void prefetch_entries(const FrameId* ids) const noexcept {
    for (size_t i = 0; ids && i < layout_.stack; ++i) pool_.prefetch_entry(ids[i]);
  }

  // Leaves out what the read before this one will have decoded.
  void prefetch_bytes(const FrameId* ids, const FrameId* before, Lookahead& ahead) const noexcept {
    if (!ids) return;
    const size_t stack = layout_.stack;
    FrameId known = before ? before[stack - 1] : FramePool::kZeroFrame;
    const FrameId* shared = std::find(ids, ids + stack, known);
    for (size_t i = shared == ids + stack ? 0 : shared - ids + 1; i < stack; known = ids[i++]) {
      pool_.prefetch_bytes(ids[i], known, ahead);
    }
  }

  FrameLayout layout_;
  size_t num_streams_, num_cached_ = 0;
  FramePool pool_;
  FrameEncoder encoder_;
  PagedArray<Stream> streams_;
  PagedArray<FrameId> last_ids_;     // [stream][stack], retained
  PagedArray<uint8_t> last_frames_;  // [stream][stack][frame bytes]
  PagedArray<uint8_t> scratch_;      // two observations and a spare frame
};

}  // namespace ecore::replay
