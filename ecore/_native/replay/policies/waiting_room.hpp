// Packed rows that wait for their episode to end.
//
// Layout: one list of rows for each stream, oldest first. A waiting row has no links, and its
// serial is a ticket that tells which call brought it. With a folder, a long list is in a file.
// Invariant: a list that is not empty starts with a row marked kFirst.
// Complexity: amortised O(1) a row.
#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "replay/options.hpp"
#include "replay/policies/policy.hpp"

namespace ecore::replay {

class WaitingRoom : public Policy {
 public:
  WaitingRoom(const Settings& settings, const Columns& columns, const Options& options,
              ScratchFolder* folder)
      : columns_(columns),
        folder_(folder),
        directory_(options.directory),
        lists_(options.streams()),
        num_envs_(options.num_envs),
        capacity_(options.capacity),
        max_steps_(settings.number("max_steps")) {}

  size_t size() const { return total_; }
  size_t num_pinned() const { return pinned_; }
  size_t size(size_t stream) const { return lists_[stream].bytes / columns_.packed_bytes(); }
  uint8_t* row(size_t stream, size_t i) {
    return lists_[stream].data() + i * columns_.packed_bytes();
  }
  Step& step(size_t stream, size_t i) { return columns_.step(row(stream, i)); }
  // Where the stream's newest episode starts.
  size_t newest_episode(size_t stream) const { return lists_[stream].newest_episode; }

  size_t nbytes() const {
    size_t bytes = 0;
    for (const List& list : lists_) bytes += list.room;
    return bytes;
  }

  // After this, one push() cannot fail.
  void reserve_push(size_t stream) {
    if (total_ >= max_steps_ && size(stream) - newest_episode(stream) >= capacity_) {
      throw std::length_error(
          std::to_string(total_) +
          " steps wait for an episode that is already longer than the buffer, and more would not "
          "fit in memory: end it with end_episodes(), or give the environment a time limit");
    }
    make_room(lists_[stream]);
  }

  void push(size_t stream, const uint8_t* row) {
    List& list = lists_[stream];
    make_room(list);
    if (columns_.step(row).is(kFirst)) list.newest_episode = size(stream);
    std::memcpy(list.data() + list.bytes, row, columns_.packed_bytes());
    list.bytes += columns_.packed_bytes();
    ++total_;
    pinned_ += stream >= num_envs_;
  }

  // Keeps the rows in [begin, end). The caller has dealt with the others' frames. It cannot fail.
  void keep(size_t stream, size_t begin, size_t end) {
    List& list = lists_[stream];
    const size_t dropped = size(stream) - (end - begin);
    total_ -= dropped;
    if (stream >= num_envs_) pinned_ -= dropped;
    list.bytes = (end - begin) * columns_.packed_bytes();
    if (begin > 0) std::memmove(list.data(), row(stream, begin), list.bytes);
    size_t start = end - begin;
    while (start > 0 && !step(stream, --start).is(kFirst)) continue;
    list.newest_episode = start;
    if (list.room <= std::max(kMaxIdleBytes, 4 * list.bytes)) return;
    try {
      move(list, list.bytes);
    } catch (const std::bad_alloc&) {
      // The list keeps its spare room until the next episode ends.
    }
  }

  void clear() {
    for (List& list : lists_) list = {};
    total_ = pinned_ = 0;
  }

  int64_t next_ticket = 0;

 private:
  static constexpr size_t kMaxIdleBytes = 64 << 10;
  static constexpr size_t kMaxRoomInMemory = 4 << 20;

  // Its rows are in one of the two places.
  struct List {
    std::unique_ptr<uint8_t[]> memory;
    std::unique_ptr<ScratchFile> file;
    size_t bytes = 0, room = 0;
    size_t newest_episode = 0;

    uint8_t* data() { return file ? reinterpret_cast<uint8_t*>(file->start()) : memory.get(); }
  };

  void make_room(List& list) {
    const size_t row_bytes = columns_.packed_bytes();
    if (list.bytes + row_bytes > list.room) move(list, 2 * list.bytes + row_bytes);
  }

  // The buffer's files have no names, so a cleaner may have taken their folder for an empty one.
  // If it cannot be made again, opening the next file says why.
  void remake_folder() const {
    for (size_t end = 0; end != std::string::npos;) {
      end = directory_.find('/', end + 1);
      mkdir(directory_.substr(0, end).c_str(), 0777);
    }
  }

  void move(List& list, size_t room) {
    List moved{nullptr, nullptr, list.bytes, room, list.newest_episode};
    if (folder_ && room > kMaxRoomInMemory) {
      remake_folder();
      moved.file = std::make_unique<ScratchFile>(*folder_);
      moved.file->map(room);
      moved.file->grow(room, room);
      moved.file->close();  // There may be more streams than a process can have open files.
    } else if (room > 0) {
      moved.memory.reset(new uint8_t[room]);
    }
    std::copy_n(list.data(), list.bytes, moved.data());
    list = std::move(moved);
  }

  const Columns& columns_;
  ScratchFolder* folder_;
  std::string directory_;
  std::vector<List> lists_;
  size_t num_envs_, capacity_, max_steps_;  // The streams from num_envs_ on are pinned.
  size_t total_ = 0, pinned_ = 0;
};

}  // namespace ecore::replay
