// Bytes of any length that a step carries, such as a simulator's state.
//
// Layout: one array of equal blocks, in memory or in a file. Each slot owns a chain of them, and
// the free ones are a chain too. A freed chain keeps its order, so a ring's blocks stay together.
// A step that is replaced in place keeps its snapshot.
// Complexity: O(the snapshot's bytes).
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/paged_array.hpp"
#include "replay/policies/policy.hpp"

namespace ecore::replay {

class Snapshots : public Policy {
 public:
  // Larger blocks waste more of the last one, but need fewer links, which are always in memory.
  Snapshots(size_t capacity, ScratchFolder* folder)
      : block_bytes_(folder ? 512 : 64),
        chains_(capacity, Addresses::as_needed),
        links_(std::min<size_t>(storage_limit(folder) / block_bytes_, UINT32_MAX),
               Addresses::as_needed),
        blocks_(links_.max_size() * block_bytes_, Addresses::as_needed, folder) {}

  size_t size() const { return chains_.size(); }
  size_t bytes_of(Slot slot) const { return chains_[slot].bytes; }
  size_t nbytes() const { return chains_.nbytes() + links_.nbytes() + blocks_.nbytes(); }
  void resize(size_t slots) { chains_.grow(slots); }
  void reserve(const Room& room) { chains_.reserve(room.steps); }

  void clear() {
    chains_.clear();
    links_.clear();
    blocks_.clear();
    num_free_ = 0;
  }

  // Calls visit(address, bytes) for each part of a snapshot, in order.
  template <class Visit>
  void for_each_part(Slot slot, Visit&& visit) const {
    const Chain& chain = chains_[slot];
    Block block = chain.first;
    for (size_t done = 0; done < chain.bytes; done += block_bytes_, block = links_[block]) {
      visit(&blocks_[block * block_bytes_], std::min<size_t>(block_bytes_, chain.bytes - done));
    }
  }

  void append_to(std::string& joined, Slot slot) const {
    for_each_part(slot, [&](const char* part, size_t bytes) { joined.append(part, bytes); });
  }

  std::string operator[](Slot slot) const {
    std::string bytes;
    bytes.reserve(bytes_of(slot));
    append_to(bytes, slot);
    return bytes;
  }

  // After this, one set() of so many bytes cannot fail.
  void reserve_bytes(size_t bytes) {
    if (blocks_for(bytes) <= num_free_) return;
    const size_t total = links_.size() + blocks_for(bytes) - num_free_;
    if (total > links_.max_size()) throw std::bad_alloc();
    links_.reserve(total);
    blocks_.reserve(total * block_bytes_);
  }

  void set(Slot slot, std::string_view bytes) {
    reserve_bytes(bytes.size());
    Chain& chain = chains_[slot];
    free(chain);
    chain.bytes = bytes.size();
    Block last = 0;
    for (size_t done = 0; done < bytes.size(); done += block_bytes_) {
      const Block block = take();
      (done == 0 ? chain.first : links_[last]) = block;
      bytes.copy(&blocks_[block * block_bytes_], block_bytes_, done);
      last = block;
    }
  }

 private:
  using Block = uint32_t;

  struct Chain {
    uint64_t bytes;
    Block first;
  };

  size_t blocks_for(size_t bytes) const { return (bytes + block_bytes_ - 1) / block_bytes_; }

  Block take() {
    if (num_free_ > 0) {
      --num_free_;
      return std::exchange(first_free_, links_[first_free_]);
    }
    links_.push_back(0);
    blocks_.grow(links_.size() * block_bytes_);
    return links_.size() - 1;
  }

  void free(const Chain& chain) {
    const size_t count = blocks_for(chain.bytes);
    if (count == 0) return;
    Block last = chain.first;
    for (size_t i = 1; i < count; ++i) last = links_[last];
    links_[last] = std::exchange(first_free_, chain.first);
    num_free_ += count;
  }

  size_t block_bytes_;
  PagedArray<Chain> chains_;
  PagedArray<Block> links_;  // The block that follows each one in its chain.
  PagedArray<char> blocks_;
  Block first_free_ = 0;
  size_t num_free_ = 0;
};

}  // namespace ecore::replay
