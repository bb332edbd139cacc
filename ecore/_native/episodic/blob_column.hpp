// Payloads of any length, one for each slot of a table.
//
// Layout: an array by slot of (address, size), each with a heap block of its own. An empty payload
// has no block.
// Invariant: a block is freed as soon as its payload is replaced, so churn does not pile them up.
// Complexity: O(size) to store a payload.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

#include "base/paged_array.hpp"

namespace ecore::episodic {

// Borrowed bytes.
struct Blob {
  const char* data;
  size_t size;
};

class BlobColumn {
 public:
  using Block = std::unique_ptr<char[]>;

  // Taking the block first is what lets set() not fail.
  static Block block_for(Blob blob) {
    may_fail();
    return Block(blob.size > 0 ? new char[blob.size] : nullptr);
  }

  explicit BlobColumn(size_t capacity) : blobs_(capacity) {}
  BlobColumn(const BlobColumn&) = delete;
  BlobColumn& operator=(const BlobColumn&) = delete;
  ~BlobColumn() { free_blocks(); }

  size_t nbytes() const { return blobs_.nbytes() + block_bytes_; }
  Blob operator[](size_t slot) const { return blobs_[slot]; }
  void grow(size_t slots) { blobs_.grow(slots); }

  void set(size_t slot, Blob blob, Block block) {
    std::copy_n(blob.data, blob.size, block.get());
    erase(slot);
    blobs_[slot] = {block.release(), blob.size};
    block_bytes_ += heap_bytes(blob.size);
  }

  void erase(size_t slot) {
    block_bytes_ -= heap_bytes(blobs_[slot].size);
    delete[] blobs_[slot].data;
    blobs_[slot] = {};
  }

  void clear() {
    free_blocks();
    blobs_.clear();
    block_bytes_ = 0;
  }

 private:
  // Common allocators add a word to a block, and round it up to 16 bytes.
  static size_t heap_bytes(size_t size) { return size > 0 ? round_up(size + 8, 16) : 0; }

  void free_blocks() {
    for (const Blob& blob : blobs_) delete[] blob.data;
  }

  PagedArray<Blob> blobs_;
  size_t block_bytes_ = 0;
};

}  // namespace ecore::episodic
