// Remembers where streams were cut, to notice several environments that take turns in one stream.
//
// A cut alone may be a reset that the buffer was not told of. But a step that comes after one cut,
// and starts where an earlier one left off, resumes another environment's episode. Where there are
// few states, a reset may land there by chance. So an observation that has opened an episode before
// proves nothing, and if whole stretches of steps lie between the cuts, most cuts must resume.
// It is saved, because it knows of steps that are gone: without that, a copy could take for a turn
// what its original knows to be a reset.
// Layout: two tables of hashes, in which a newer one replaces an older one in its cell.
// Complexity: O(1), plus O(obs bytes) to hash an observation.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "replay/observations.hpp"
#include "replay/step.hpp"

namespace ecore::replay {

class CutMemory {
 public:
  static constexpr size_t kCells = 2048;
  static constexpr size_t kHeaderWords = 4, kMaxSavedWords = kHeaderWords + 3 * kCells;

  bool has_cuts() const { return cuts_ > 0; }
  void note_join(size_t steps = 1) { uncut_steps_ += steps; }

  void note_start(uint64_t obs) {
    starts_[obs % kCells] = obs;
    ++uncut_steps_;
  }

  // A stream left off at one observation, and its next step starts from another.
  void note_cut(size_t stream, uint64_t left_at, uint64_t obs) {
    resumes_ += resumed(stream, obs) != nullptr;
    ++cuts_;
    starts_[obs % kCells] = obs;
    ends_[(left_at + stream) % kCells] = {left_at + stream, uncut_steps_};
  }

  // Whether a cut to this observation shows that environments take turns.
  bool shows_turns(size_t stream, uint64_t obs) const {
    const End* end = resumed(stream, obs);
    return end &&
           (end->uncut_steps == uncut_steps_ || (resumes_ >= 2 && 2 * resumes_ + 1 >= cuts_));
  }

  // Writes the three counts, the number of starts, those starts, and then the ends. Returns how
  // many words that took.
  size_t save(uint64_t* words) const {
    uint64_t* out = std::copy_if(starts_.begin(), starts_.end(), words + kHeaderWords,
                                 [](uint64_t hash) { return hash != 0; });
    words[0] = uncut_steps_, words[1] = cuts_, words[2] = resumes_;
    words[3] = out - (words + kHeaderWords);
    for (const End& end : ends_) {
      if (end.hash != 0) *out++ = end.hash, *out++ = end.uncut_steps;
    }
    return out - words;
  }

  void load(const uint64_t* words, size_t count) {
    require(
        count >= kHeaderWords && words[3] <= count - kHeaderWords && (count - words[3]) % 2 == 0,
        "the memory of cuts has the wrong length");
    uncut_steps_ = words[0], cuts_ = words[1], resumes_ = words[2];
    size_t i = kHeaderWords;
    for (; i < kHeaderWords + words[3]; ++i) starts_[words[i] % kCells] = words[i];
    for (; i < count; i += 2) ends_[words[i] % kCells] = {words[i], words[i + 1]};
  }

 private:
  friend class CutsBeforeCall;

  struct End {
    uint64_t hash, uncut_steps;
  };

  const End* resumed(size_t stream, uint64_t obs) const {
    const End& end = ends_[(obs + stream) % kCells];
    return end.hash == obs + stream && starts_[obs % kCells] != obs ? &end : nullptr;
  }

  std::array<End, kCells> ends_{};
  std::array<uint64_t, kCells> starts_{};
  uint64_t uncut_steps_ = 0, cuts_ = 0, resumes_ = 0;
};

// What a memory of cuts was before the newest call, whose steps may yet be taken back. Most calls
// only count joins, so the tables are copied just when a call is about to change them.
class CutsBeforeCall {
 public:
  // Returns the call's number.
  uint64_t begin(const CutMemory& memory) {
    uncut_steps_ = memory.uncut_steps_;
    is_copied_ = false;
    return ++calls_;
  }

  void keep_tables(const CutMemory& memory) {
    if (!std::exchange(is_copied_, true)) copy_ = memory;
  }

  // Does nothing if another call has begun since.
  void restore(CutMemory& memory, uint64_t call) const {
    if (call != calls_) return;
    if (is_copied_) memory = copy_;
    memory.uncut_steps_ = uncut_steps_;
  }

 private:
  CutMemory copy_;
  uint64_t uncut_steps_ = 0, calls_ = 0;
  bool is_copied_ = false;
};

// These two give equal hashes for equal observations. Frames are hashed in the order of their
// store.
inline uint64_t given_hash(const Columns& columns, const Observations& given, size_t row) {
  uint64_t hash = 0;
  for (size_t c = 0; c < given.count; ++c) {
    if (columns[c].blobs) {
      hash = hash_view(hash, given.leaves[c].view(row));
      continue;
    }
    const uint8_t* value = given.leaves[c].at(row);
    if (columns[c].frames) value = columns[c].frames->in_frame_order(value);
    hash = hash_bytes(hash, value, columns[c].value_bytes);
  }
  return hash;
}

// That of a row's next_obs if it comes with a successor, and else that of its obs.
inline uint64_t stored_hash(const Columns& columns, size_t leaves, Outcome stored) {
  uint64_t hash = 0;
  for (size_t c = 0; c < leaves; ++c) {
    const Column& column = columns[stored.successor ? leaves + c : c];
    if (column.blobs) {
      hash = hash_view(hash, column.blob(stored.row));
      continue;
    }
    const uint8_t* plain = stored.successor ? stored.successor : stored.row;
    const uint8_t* value = column.frames ? column.frames->in_frame_order(column.ids(stored.row))
                                         : plain + column.offset;
    hash = hash_bytes(hash, value, column.value_bytes);
  }
  return hash;
}

[[noreturn]] inline void refuse_mixed_stream(const std::string& which) {
  throw std::invalid_argument(
      which +
      " does not follow the one before it, but goes on from an earlier one, so several "
      "environments seem to share one stream. That would cut their windows and returns short: "
      "declare num_envs, and give each environment its own env_ids. If it is one environment that "
      "was reset, call end_episodes() at each reset");
}

}  // namespace ecore::replay
