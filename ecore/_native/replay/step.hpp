// The header that every stored row carries, and the state of a stream of such rows.
//
// Invariants of the links, which join consecutive steps of one stream, across episodes too:
//   - a.next == b exactly when b.previous == a, and then a.serial < b.serial;
//   - a step that ends its episode is followed by one marked kFirst;
//   - kContinues is set exactly when there is a next step and it is not marked kFirst.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace ecore::replay {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// A row's place in the table.
using Slot = uint32_t;
inline constexpr Slot kNoSlot = UINT32_MAX;
inline constexpr int64_t kNoHandle = -1;

// The first four are part of the file format.
enum Flag : uint32_t {
  kTerminated = 1,
  kTruncated = 2,
  kFirst = 4,  // It does not follow the step before it in its stream.
  kPinned = 8,
  kContinues = 16,
};

// Packed, so that rows of float32 data need no padding.
#pragma pack(push, 4)
struct Step {
  int64_t serial;       // Its order of arrival.
  uint32_t generation;  // Tells it from the steps that had its slot before.
  uint32_t stream;
  Slot previous;
  Slot next;
  float reward;
  uint32_t flags;

  bool is(uint32_t flag) const { return (flags & flag) != 0; }
  bool ends_episode() const { return is(kTerminated | kTruncated); }
};
#pragma pack(pop)

// What is expected of an environment's next row. It is part of the file format.
enum NextRow : uint8_t {
  kTransition = 0,
  kReset = 1,
  kResetIfGameRestarted = 2,
  kFreshStart = 3,  // It opens an episode, and so should not start from the final observation.
};

// All but `last` and `open` belong to an environment, so only its unpinned stream uses them.
struct Stream {
  int64_t frame_number = -1;  // The emulator's, at the last row, or -1 if none was given.
  uint64_t final_hash = 0;    // That of the last observation, unless a transition is expected.
  Slot last = kNoSlot;        // The newest stored step, unless it was evicted.
  uint8_t open = false;       // Whether an episode is in progress.
  uint8_t next_row = kTransition;
};

}  // namespace ecore::replay
