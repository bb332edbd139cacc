// Files without names, mapped into memory, so that the page cache decides what stays in RAM.
//
// Layout: a ScratchFile is one file and one shared mapping, which may reach past the file's end.
// Its ScratchFolder lists it. The system frees a file when it is closed, however its process ends.
// Invariant: the disk has set blocks aside for every byte of a file. Otherwise a full disk would
// show only as a SIGBUS, at some later write to the mapping.
// Functions that need the disk throw DiskError, and then have changed nothing.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/ioctl.h>
#elif defined(__APPLE__)
#include <sys/mount.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "base/platform.hpp"

namespace ecore {

// It is a kind of std::bad_alloc, so whatever survives a lack of memory survives a full disk too.
struct DiskError : std::bad_alloc {
  DiskError(int number, std::string path) : code(number), folder(std::move(path)) {}
  int code;  // An errno.
  std::string folder;
};

class ScratchFile;

// It must outlive its files.
class ScratchFolder {
 public:
  explicit ScratchFolder(std::string path) : path_(std::move(path)) {}
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  // The size of its disk, or if that is not known a size beyond any disk's.
  size_t disk_bytes() const {
    constexpr size_t kVast = size_t{1} << 46;
#ifdef __APPLE__
    struct statfs disk;  // There, statvfs counts blocks in only 32 bits.
    if (statfs(path_.c_str(), &disk) != 0 || disk.f_blocks == 0) return kVast;
    return std::min<size_t>(kVast, size_t{disk.f_blocks} * disk.f_bsize);
#else
    struct statvfs disk;
    if (statvfs(path_.c_str(), &disk) != 0 || disk.f_blocks == 0) return kVast;
    return std::min<size_t>(kVast, size_t{disk.f_blocks} * disk.f_frsize);
#endif
  }

  // Tells the system whether the files are about to be read from start to end.
  void expect_scan(bool scanning);

  // For a forked child, which must neither write to its parent's files nor keep them alive. It
  // closes them, and leaves private zeros at their addresses.
  void leave_to_parent();

 private:
  friend class ScratchFile;

  std::string path_;
  std::vector<ScratchFile*> files_;
};

class ScratchFile {
 public:
  explicit ScratchFile(ScratchFolder& folder) : folder_(folder) {
    folder.files_.reserve(folder.files_.size() + 1);
    descriptor_ = open_unnamed();
    folder.files_.push_back(this);
    overwrite_in_place();
  }

  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  ~ScratchFile() {
    if (start_) release_pages(start_, mapped_);
    close();
    folder_.files_.erase(std::find(folder_.files_.begin(), folder_.files_.end(), this));
  }

  char* start() const { return start_; }
  size_t mapped() const { return mapped_; }
  size_t size() const { return size_; }

  // Takes addresses for this many bytes in all. Those that it had may move.
  void map(size_t bytes) {
    may_fail();
#ifdef ECORE_LINUX
    if (start_) {
      start_ = extend_pages(start_, mapped_, bytes);
      mapped_ = bytes;
      return;
    }
#endif
    void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (address == MAP_FAILED && errno == ENOMEM) throw std::bad_alloc();
    if (address == MAP_FAILED) fail(errno);
    if (start_) release_pages(start_, mapped_);
    start_ = static_cast<char*>(address);
    mapped_ = bytes;
  }

  // Lengthens the file with zeros: to `wanted` bytes, or on a crowded disk to those `needed`.
  void grow(size_t needed, size_t wanted) {
    if (needed <= size_) return;
    may_fail();
    int error = allocate(wanted);
    if (error != 0 && needed < wanted) error = allocate(needed);
    if (error != 0) fail(error);
  }

  // Makes part of the file ready to be written, with one call in place of a fault for each page.
  void commit(size_t begin, size_t end) {
    try {
      commit_pages(start_ + begin, end - begin);
    } catch (const std::bad_alloc&) {
      if (errno == EFAULT) fail(ENOSPC);  // Some disks promise blocks that they do not have.
      throw;
    }
  }

  // Gives the rest of the file back to the disk. If that fails, the rest becomes zeros.
  void shrink(size_t bytes) {
    if (bytes >= size_) return;
    if (ftruncate(descriptor_, bytes) == 0) {
      size_ = bytes;
    } else {
      std::memset(start_ + bytes, 0, size_ - bytes);
    }
  }

  // The mapping stays, and keeps the file alive, but the file's size is now fixed.
  void close() {
    if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
  }

 private:
  friend class ScratchFolder;

  [[noreturn]] void fail(int error) const { throw DiskError(error, folder_.path_); }

  int open_unnamed() const {
#if defined(ECORE_LINUX) && defined(O_TMPFILE)
    const int flags = O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC;
    if (const int opened = open(folder_.path_.c_str(), flags, 0600); opened >= 0) return opened;
#endif
    // On other systems and disks, the file has a name for a moment, while it is still empty.
    std::string name = folder_.path_ + "/.ecore-XXXXXX";
    const int opened = mkstemp(name.data());
    if (opened < 0) fail(errno);
    unlink(name.c_str());
    fcntl(opened, F_SETFD, FD_CLOEXEC);
    return opened;
  }

  // Btrfs would take new blocks for every write, unless it is told not to. Other disks refuse.
  void overwrite_in_place() const {
#ifdef ECORE_LINUX
    long flags = 0x00800000;  // This is FS_NOCOW_FL, and the request is FS_IOC_SETFLAGS.
    long present = 0;
    if (ioctl(descriptor_, _IOR('f', 1, long), &present) != 0) return;
    flags |= present;
    ioctl(descriptor_, _IOW('f', 2, long), &flags);
#endif
  }

  // These three return an errno, or 0.
  int allocate(size_t bytes) {
    int error;
    do {
      error = set_aside(bytes);
      if (error == EOPNOTSUPP || error == ENOTSUP || error == EINVAL) error = write_zeros(bytes);
    } while (error == EINTR);
    if (error == 0) {
      size_ = bytes;
    } else {
      // A call that fails may still have taken the last of the disk.
      [[maybe_unused]] const int ignored = ftruncate(descriptor_, size_);
    }
    return error;
  }

  int set_aside([[maybe_unused]] size_t bytes) const {
#if defined(ECORE_LINUX)
    return fallocate(descriptor_, 0, size_, bytes - size_) == 0 ? 0 : errno;
#elif defined(F_PREALLOCATE)
    fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, static_cast<off_t>(bytes - size_), 0};
    if (fcntl(descriptor_, F_PREALLOCATE, &request) == -1) return errno;
    return ftruncate(descriptor_, bytes) == 0 ? 0 : errno;
#else
    return ENOTSUP;
#endif
  }

  int write_zeros(size_t bytes) const {
    const std::vector<char> zeros(std::min<size_t>(bytes - size_, 1 << 20));
    for (size_t at = size_; at < bytes;) {
      const auto written =
          pwrite(descriptor_, zeros.data(), std::min(zeros.size(), bytes - at), at);
      if (written < 0) return errno;
      at += written;
    }
    // A network disk reports that it is full only once the bytes reach it.
    return fsync(descriptor_) == 0 ? 0 : errno;
  }

  ScratchFolder& folder_;
  int descriptor_ = -1;
  char* start_ = nullptr;
  size_t mapped_ = 0;
  size_t size_ = 0;
};

inline void ScratchFolder::expect_scan(bool scanning) {
  for (const ScratchFile* file : files_) {
    if (file->start_)
      madvise(file->start_, file->mapped_, scanning ? MADV_SEQUENTIAL : MADV_NORMAL);
  }
}

inline void ScratchFolder::leave_to_parent() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  for (ScratchFile* file : files_) {
    if (file->start_) mmap(file->start_, file->mapped_, PROT_READ | PROT_WRITE, flags, -1, 0);
    file->close();
  }
}

// More bytes than an array could ever fill: in this folder, or if it is null in memory and swap.
inline size_t storage_limit(const ScratchFolder* folder) {
  return 2 * std::max(physical_memory_bytes(), folder ? folder->disk_bytes() : 0);
}

// Whether the page that holds this address can be read without waiting for the disk.
inline bool is_cached(const void* address) {
  const uintptr_t page = reinterpret_cast<uintptr_t>(address) & ~(page_bytes() - 1);
#ifdef __linux__
  unsigned char state = 1;
#else
  char state = 1;
#endif
  mincore(reinterpret_cast<char*>(page), 1, &state);
  return state & 1;
}

// Has the disk start to read these mapped pages, and returns without waiting for them.
inline void start_reading(uintptr_t begin, uintptr_t end) {
  // Linux shortens a request to the disk's read-ahead, which is seldom less than this.
  constexpr uintptr_t kMaxRequest = 128 << 10;
  for (; begin < end; begin += kMaxRequest) {
    madvise(reinterpret_cast<char*>(begin), std::min(kMaxRequest, end - begin), MADV_WILLNEED);
  }
}

}  // namespace ecore
