// What a collector and an owner tell each other: calls as records, and notes beside the queue.
//
// Layout of a record, which describes itself and has no padding:
//   [RecordHeader | env_ids | an InputHeader and its values, for each given input | snapshots]
// An input that all rows share has one value. A snapshot, or a value of any length, is its length
// and then its bytes.
// Complexity: O(record bytes) to write one. Reading copies nothing but the env_ids.
#pragma once

#include <atomic>

#include "replay/steps.hpp"
#include "replay/writers/queue_memory.hpp"

namespace ecore::replay {

enum class Call : uint8_t {
  store,
  ask_to_store,  // Claims the rows' streams and checks the rows, but stores nothing.
  ask_to_end,    // Claims all the streams of these environments.
  end,           // These two have a row for each environment, whose reward is its bootstrap value.
  end_and_discard,
  release,  // Gives up all of the collector's streams.
};

struct RecordHeader {
  uint64_t count;
  uint32_t width, env_ids, inputs;
  Call call;
  uint8_t traits;
  bool pinned : 1, has_env_axis : 1, has_snapshots : 1;
};

struct InputHeader {
  uint64_t bytes;
  uint32_t index;
  uint16_t is_shared, any_length;
};

// Gives append(data, bytes) the record of the first `count` rows, piece by piece.
template <class Append>
void write_record(Call call, const Steps& steps, size_t count, Append append) {
  RecordHeader header{
      count,        uint32_t(steps.width), uint32_t(steps.env_ids.size()), 0, call, steps.traits,
      steps.pinned, steps.has_env_axis,    !steps.snapshots.empty()};
  for (const Input& input : steps.inputs) header.inputs += bool(input);
  const auto append_with_length = [&](std::string_view value) {
    const uint64_t length = value.size();
    append(&length, sizeof length);
    if (length > 0) append(value.data(), length);
  };
  append(&header, sizeof header);
  append(steps.env_ids.data(), steps.env_ids.size() * sizeof(int64_t));
  for (uint32_t index = 0; index < steps.inputs.size(); ++index) {
    const Input& input = steps[index];
    if (!input) continue;
    const InputHeader given{input.bytes, index, input.stride == 0, input.any_length};
    append(&given, sizeof given);
    if (input.any_length) {
      const size_t values = given.is_shared ? 1 : count;
      for (size_t row = 0; row < values; ++row) append_with_length(input.view(row));
    } else if (given.is_shared || input.stride == input.bytes) {
      append(input.data, input.bytes * (given.is_shared ? 1 : count));
    } else {
      for (size_t row = 0; row < count; ++row) append(input.at(row), input.bytes);
    }
  }
  for (size_t row = 0; header.has_snapshots && row < count; ++row) {
    append_with_length(steps.snapshots[row]);
  }
}

inline size_t record_bytes(const Steps& steps, size_t count) {
  size_t total = 0;
  write_record(Call::store, steps, count, [&](const void*, size_t bytes) { total += bytes; });
  return total;
}

inline Call call_of(const uint8_t* record) {
  RecordHeader header;
  std::memcpy(&header, record, sizeof header);
  return header.call;
}

// Points opened `steps` into a record.
inline void read_record(const uint8_t* record, Steps& steps) {
  const auto next = [&](size_t bytes) { return (record += bytes) - bytes; };
  const auto read = [&](auto& value) { std::memcpy(&value, next(sizeof value), sizeof value); };
  const auto read_views = [&](std::vector<std::string_view>& views, size_t count) {
    views.resize(count);
    for (std::string_view& view : views) {
      uint64_t length;
      read(length);
      view = {reinterpret_cast<const char*>(next(length)), length};
    }
  };
  RecordHeader header;
  read(header);
  steps.count = header.count, steps.width = header.width, steps.traits = header.traits;
  steps.pinned = header.pinned, steps.has_env_axis = header.has_env_axis;
  steps.env_ids.resize(header.env_ids);
  for (int64_t& env : steps.env_ids) read(env);
  std::fill(steps.inputs.begin(), steps.inputs.end(), Input{});
  for (uint32_t i = 0; i < header.inputs; ++i) {
    InputHeader given;
    read(given);
    Input& input = steps.inputs[given.index];
    input.bytes = given.bytes;
    input.stride = given.is_shared ? 0 : given.bytes;
    input.any_length = given.any_length;
    const size_t values = given.is_shared ? 1 : steps.count;
    if (!input.any_length) {
      input.data = next(given.bytes * values);
      continue;
    }
    steps.views.resize(steps.inputs.size());
    read_views(steps.views[given.index], values);
    input.data = reinterpret_cast<const uint8_t*>(steps.views[given.index].data());
  }
  steps.bonuses.clear();
  read_views(steps.snapshots, header.has_snapshots ? steps.count : 0);
}

// The owner's news, as bits. All but the first make the collector's next call stop and ask.
enum News : uint32_t {
  kPassingFailure = 1,  // The oldest record waits for memory or disk, and is tried again.
  kLastingFailure = 2,  // It is tried again only when the collector asks.
  kWarnings = 4,
  kClosed = 8,  // The buffer was dropped.
};

// A request's number has its kind in the lowest bit.
enum Request : uint32_t { kReport, kDiscard };

struct Notes {
  static constexpr size_t kReplyBytes = 56 << 10;

  static Notes& in(const QueueMemory& memory) { return *reinterpret_cast<Notes*>(memory.notes()); }

  alignas(128) std::atomic<uint32_t> news;

  // How often the insert limit has held the queue back, and the buffer's counts the last time.
  alignas(128) std::atomic<uint64_t> holds;
  std::atomic<int64_t> inserts, samples;

  // Why the last question was refused, or "". It is read once the question has left the queue.
  char refusal[2048];

  // The collector reads `reply` once `answered` equals its latest `request`.
  std::atomic<uint64_t> request, answered;
  size_t reply_bytes;
  char reply[kReplyBytes];
};
static_assert(QueueMemory::kNotesOffset + sizeof(Notes) <= QueueMemory::kFrontBytes);

}  // namespace ecore::replay
