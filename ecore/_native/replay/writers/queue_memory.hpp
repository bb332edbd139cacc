// The memory that a collector and an owner share, and the pipe by which each wakes the other.
//
// Layout of the file, which has no name:
//   [kFrontBytes: positions and notes | the ring | the annex, for a record too large for the ring]
// The annex exists only while such a record does. No data crosses the pipe. It also tells each side
// when the other has gone.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "base/platform.hpp"

namespace ecore::replay {

class Mapping {
 public:
  Mapping(int file, size_t offset, size_t bytes) : bytes_(bytes) {
    may_fail();
    start_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    if (start_ == MAP_FAILED) throw std::bad_alloc();
  }
  ~Mapping() { munmap(start_, bytes_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  uint8_t* data() const { return static_cast<uint8_t*>(start_); }

 private:
  void* start_;
  size_t bytes_;
};

// The file starts as zeros, which is an empty queue. The caller keeps its descriptor open.
class QueueMemory {
 public:
  // The ring's size is a multiple of this too, so the annex starts on a page of any size.
  static constexpr size_t kFrontBytes = 64 << 10;
  static constexpr size_t kNotesOffset = 1024;

  explicit QueueMemory(int file) : file_(file), bytes_(size_of(file)), mapping_(file, 0, bytes_) {}

  uint8_t* positions() const { return mapping_.data(); }
  uint8_t* notes() const { return mapping_.data() + kNotesOffset; }
  uint8_t* ring() const { return mapping_.data() + kFrontBytes; }
  size_t ring_bytes() const { return bytes_ - kFrontBytes; }

  // It is written and not mapped, so that a lack of room is an error and not a signal.
  void write_annex(size_t offset, const uint8_t* data, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
      const size_t most = std::min<size_t>(bytes - done, 1 << 30);  // macOS refuses 2 GB.
      const ssize_t written = pwrite(file_, data + done, most, bytes_ + offset + done);
      if (written >= 0) {
        done += written;
      } else if (const int code = errno; code != EINTR) {
        drop_annex();
        throw std::length_error(std::string("the writer's queue cannot grow to hold this call (") +
                                std::strerror(code) + "): add fewer steps at a time");
      }
    }
  }

  void map_annex(std::optional<Mapping>& into, size_t bytes) const {
    into.emplace(file_, bytes_, bytes);
  }

  void drop_annex() const { [[maybe_unused]] const int status = ftruncate(file_, bytes_); }

 private:
  static size_t size_of(int file) {
    struct stat status;
    if (fstat(file, &status) != 0) throw std::bad_alloc();
    return status.st_size;
  }

  int file_;
  size_t bytes_;
  Mapping mapping_;
};

// One end of a socket pair. The caller keeps its descriptor open.
class Bell {
 public:
  explicit Bell(int pipe) : pipe_(pipe) {}

  // A pipe that is full has rings enough in it. Returns false if the other side has gone.
  bool ring() const {
#ifdef MSG_NOSIGNAL
    constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
#else
    constexpr int kFlags = MSG_DONTWAIT;  // Here the socket itself has SIGPIPE switched off.
#endif
    return send(pipe_, "", 1, kFlags) == 1 || !has_gone();
  }

  // Sleeps until a ring, a signal or the time, where -1 is for ever. Returns as ring() does.
  bool wait(int milliseconds) const {
    const int events = events_within(milliseconds);
    char rings[256];
    const bool is_at_end = (events & POLLIN) && recv(pipe_, rings, sizeof rings, MSG_DONTWAIT) == 0;
    return !is_at_end && !(events & kGone);
  }

  bool has_gone() const { return (events_within(0) & kGone) != 0; }

 private:
  static constexpr int kGone = POLLHUP | POLLERR | POLLNVAL;

  int events_within(int milliseconds) const {
    pollfd watched{pipe_, POLLIN, 0};
    return poll(&watched, 1, milliseconds) > 0 ? watched.revents : 0;
  }

  int pipe_;
};

}  // namespace ecore::replay
