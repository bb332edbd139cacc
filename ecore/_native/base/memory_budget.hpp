// Refuses memory that would pass a container's limit, where Linux would grant it and then kill.
//
// Layout: a count of the bytes that ecore has committed, and an allowance that may be taken without
// asking the system. When that runs out, each control group's limit and use are read anew, so other
// processes in the container count too, and a limit may be raised. Any thread may call.
// Complexity: two atomic additions, and a few small file reads for each kMaxAllowance bytes.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <new>
#include <string>
#include <vector>

namespace ecore {

struct OverMemoryLimit : std::bad_alloc {
  OverMemoryLimit(int64_t bytes, const char* path) : limit(bytes), file(path) {}

  int64_t limit;
  const char* file;  // Where the limit was read.
};

class MemoryBudget {
 public:
  // Each file holds a control group's limit, and lies beside the group's memory.stat.
  void watch(const std::vector<std::string>& limit_files) {
    // The old list is never freed, because another thread may be reading it.
    limit_files_ = new std::vector<std::string>(limit_files);
    allowance_ = 0;
  }

  // Throws OverMemoryLimit, and then has counted nothing.
  void take(size_t count) {
    const auto bytes = static_cast<int64_t>(count);
    if (allowance_.fetch_sub(bytes) < bytes) {
      allowance_ = 0;
      allowance_ = std::min(room_after(bytes) / 4, kMaxAllowance);
    }
    committed_ += bytes;
  }

  void give_back(size_t count) { committed_ -= static_cast<int64_t>(count); }

 private:
  static constexpr int64_t kMaxAllowance = 16 << 20;
  // A thirty-second of a limit, up to this, is left for drawing batches and for saving.
  static constexpr int64_t kMaxSpare = 256 << 20;

  int64_t room_after(int64_t bytes) const {
    int64_t least = INT64_MAX;
    const std::vector<std::string>* files = limit_files_;
    if (!files) return least;
    for (const std::string& file : *files) {
      const int64_t limit = read_limit(file);
      if (limit < 0) continue;
      const int64_t used = std::max(committed_.load(), read_use(file));
      const int64_t room = limit - std::min(limit / 32, kMaxSpare) - used - bytes;
      if (room < 0) throw OverMemoryLimit(limit, file.c_str());
      least = std::min(least, room);
    }
    return least;
  }

  // Returns -1 if there is no limit.
  static int64_t read_limit(const std::string& path) {
    std::FILE* file = std::fopen(path.c_str(), "r");
    if (!file) return -1;
    long long limit;
    if (std::fscanf(file, "%lld", &limit) != 1) limit = -1;
    std::fclose(file);
    return limit;
  }

  // The group's memory that the system cannot take back. Cached files are not part of it.
  static int64_t read_use(const std::string& limit_file) {
    const std::string path = limit_file.substr(0, limit_file.rfind('/')) + "/memory.stat";
    std::FILE* file = std::fopen(path.c_str(), "r");
    if (!file) return 0;
    char name[64];
    long long bytes, in_version_1 = 0, in_version_2 = 0;
    const auto is = [&](const char* wanted) { return std::strcmp(name, wanted) == 0; };
    while (std::fscanf(file, "%63s %lld", name, &bytes) == 2) {
      if (is("total_rss") || is("total_shmem")) in_version_1 += bytes;
      if (is("anon") || is("shmem")) in_version_2 += bytes;
    }
    std::fclose(file);
    return std::max(in_version_1, in_version_2);
  }

  std::atomic<const std::vector<std::string>*> limit_files_{nullptr};
  std::atomic<int64_t> committed_{0}, allowance_{0};
};

}  // namespace ecore
