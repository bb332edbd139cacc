// How a step's arrays are packed into one row, and copied back out.
//
// Layout of a row: [plain obs | obs ids | action, extras... | Step | copy | next_obs ids].
// A column is plain, and holds its value, or it holds ids into a store that obs and next_obs share:
// a FrameStore for Frames, and a BlobStore for a Text or a Ragged. The plain next_obs is not in the
// row: successors.hpp keeps it, by the number `copy`. It is laid out like the plain obs, and is
// called the row's successor. Until a row is stored, its successor lies right behind it.
// Columns are numbered: the obs leaves, then the next_obs leaves, then all others.
// Invariant: a packed row owns one reference to each frame and blob that it names. A row of zeros
// owns none.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "base/blob_store.hpp"
#include "base/paged_array.hpp"
#include "base/runtime.hpp"
#include "replay/frames/frame_store.hpp"
#include "replay/step.hpp"

namespace ecore::replay {

// One array of a step, as declared.
struct Leaf {
  size_t bytes = 0;
  FrameLayout frames{0, 0, 0};  // The stack is 0 unless it is Frames.
  bool compress = false;
  bool any_length = false;

  bool is_plain() const { return frames.stack == 0 && !any_length; }
};

// One value for each row of a batch. A stride of 0 repeats one value, and null means not given.
struct Input {
  const uint8_t* data = nullptr;
  size_t stride = 0;
  size_t bytes = 0;         // Those of one value.
  bool any_length = false;  // If so, each value is a string_view of the true one.

  explicit operator bool() const { return data != nullptr; }
  const uint8_t* at(size_t row) const { return data + row * stride; }
  template <class T>
  T get(size_t row, size_t element = 0) const {
    T value;
    std::memcpy(&value, at(row) + element * sizeof(T), sizeof(T));
    return value;
  }
  std::string_view view(size_t row) const {
    if (any_length) return get<std::string_view>(row);
    return {reinterpret_cast<const char*>(at(row)), bytes};
  }
  bool flag(size_t row) const { return data && *at(row) != 0; }
};

// One row of a batch.
struct StepInputs {
  const Input* columns;
  const Input* next_obs;  // One for each obs leaf. They stand in for the columns of that name.
  size_t row;
};

struct Column {
  size_t offset = 0;        // In the row, or for a plain next_obs in its successor.
  size_t stored_bytes = 0;  // In the row.
  size_t value_bytes = 0;   // In a batch, which gets a blob's id, and then reads it by that.
  FrameStore* frames = nullptr;
  BlobStore* blobs = nullptr;

  bool is_plain() const { return !frames && !blobs; }
  BlobId& blob_id(uint8_t* row) const { return *reinterpret_cast<BlobId*>(row + offset); }
  BlobId blob_id(const uint8_t* row) const { return get<BlobId>(row); }
  std::string_view blob(const uint8_t* row) const { return (*blobs)[blob_id(row)]; }
  FrameId* ids(uint8_t* row) const { return reinterpret_cast<FrameId*>(row + offset); }
  const FrameId* ids(const uint8_t* row) const {
    return reinterpret_cast<const FrameId*>(row + offset);
  }
  template <class T>
  T get(const uint8_t* row, size_t element = 0) const {
    T value;
    std::memcpy(&value, row + offset + element * sizeof(T), sizeof(T));
    return value;
  }
  template <class T>
  void set(uint8_t* row, T value) const {
    std::memcpy(row + offset, &value, sizeof(T));
  }
};

// A row with its plain next_obs, wherever that is. Both are null if there is no such row.
struct Outcome {
  const uint8_t* row = nullptr;
  const uint8_t* successor = nullptr;
};

// Copies kPieces pieces of kPiece bytes out of each row, of which the last may overlap the one
// before. A call to memcpy for each row would cost more than the copy.
template <size_t kPiece, size_t kPieces>
void copy_pieces(const uint8_t* const* rows, size_t count, size_t offset, size_t bytes,
                 uint8_t* out) {
  const size_t last = bytes - kPiece;
  for (size_t i = 0; i < count; ++i, out += bytes) {
    const uint8_t* value = rows[i] + offset;
    std::memcpy(out, value, (kPieces - 1) * kPiece);
    std::memcpy(out + last, value + last, kPiece);
  }
}

inline void copy_long(const uint8_t* const* rows, size_t count, size_t offset, size_t bytes,
                      uint8_t* out) {
  for (size_t i = 0; i < count; ++i) std::memcpy(out + i * bytes, rows[i] + offset, bytes);
}

// Chooses the fastest of those routines for values of this many bytes.
inline decltype(&copy_long) copier_for(size_t bytes) {
  static constexpr decltype(&copy_long) kSixteens[] = {
      copy_pieces<16, 1>, copy_pieces<16, 2>, copy_pieces<16, 3>, copy_pieces<16, 4>,
      copy_pieces<16, 5>, copy_pieces<16, 6>, copy_pieces<16, 7>, copy_pieces<16, 8>};
  if (bytes == 0 || bytes > 16 * std::size(kSixteens)) return copy_long;
  if (bytes >= 16) return kSixteens[(bytes - 1) / 16];
  if (bytes >= 8) return bytes == 8 ? copy_pieces<8, 1> : copy_pieces<8, 2>;
  if (bytes >= 4) return bytes == 4 ? copy_pieces<4, 1> : copy_pieces<4, 2>;
  return bytes == 1 ? copy_pieces<1, 1> : copy_pieces<2, 2>;
}

class Columns {
 public:
  // The most rows that one call to copy_out() takes.
  static constexpr size_t kBlock = 64;

  Columns(const std::vector<Leaf>& obs, const std::vector<Leaf>& others, size_t streams,
          size_t max_rows, ScratchFolder* folder)
      : folder_(folder), columns_(2 * obs.size() + others.size()), obs_count_(obs.size()) {
    for (size_t i = 0; i < obs.size(); ++i) {
      if (obs[i].is_plain()) columns_[i] = place(obs[i], {});
    }
    plain_obs_bytes_ = stride_;
    for (size_t i = 0; i < obs.size(); ++i) {
      if (!obs[i].is_plain()) columns_[i] = place(obs[i], new_store(obs[i], streams, 2 * max_rows));
    }
    for (size_t i = 0; i < others.size(); ++i) {
      columns_[2 * obs_count_ + i] = place(others[i], new_store(others[i], streams, max_rows));
    }
    header_ = round_up(stride_, alignof(Step));
    stride_ = after_header_ =
        header_ + sizeof(Step) + (plain_obs_bytes_ > 0 ? sizeof(uint32_t) : 0);
    for (size_t i = 0; i < obs.size(); ++i) {
      columns_[obs_count_ + i] = obs[i].is_plain() ? columns_[i] : place(obs[i], columns_[i]);
    }
    used_ = stride_;
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Part part{c, columns_[c].offset, columns_[c].stored_bytes};
      if (!columns_[c].is_plain()) {
        shared_parts_.push_back(part);
      } else if (!is_next_obs(c)) {
        (c < obs_count_ ? obs_parts_ : other_parts_).push_back(part);
      }
    }
    // Whole cache lines spare a miss at most reads, and are worth an eighth more memory.
    const size_t in_lines = round_up(stride_, kCacheLine);
    stride_ = in_lines - stride_ <= stride_ / 8 ? in_lines : round_up(stride_, alignof(Step));
  }

  size_t size() const { return columns_.size(); }
  const Column& operator[](size_t index) const { return columns_[index]; }
  size_t stride() const { return stride_; }
  size_t header() const { return header_; }
  size_t used() const { return used_; }
  bool is_next_obs(size_t index) const { return index >= obs_count_ && index < 2 * obs_count_; }

  // Whether each value is just its bytes, in the row or in its successor.
  bool are_all_plain() const { return 2 * obs_parts_.size() + other_parts_.size() == size(); }
  size_t plain_obs_bytes() const { return plain_obs_bytes_; }
  bool in_successor(size_t index) const { return is_next_obs(index) && columns_[index].is_plain(); }
  // The size of a row that is not stored yet, with its successor.
  size_t packed_bytes() const { return stride_ + round_up(plain_obs_bytes_, alignof(Step)); }
  const uint8_t* packed_successor(const uint8_t* row) const { return row + stride_; }

  Step& step(uint8_t* row) const { return *reinterpret_cast<Step*>(row + header_); }
  const Step& step(const uint8_t* row) const {
    return *reinterpret_cast<const Step*>(row + header_);
  }

  size_t store_bytes() const {
    size_t bytes = 0;
    for (const auto& store : stores_) bytes += store->nbytes();
    for (const auto& store : blob_stores_) bytes += store->nbytes();
    return bytes;
  }

  // After this, packing or overwriting one row can fail only before it changes anything.
  void reserve_row() {
    for (const auto& store : stores_) store->reserve(2);
  }

  // The first half of packing: stores a step's frames and blobs, and notes their ids in the row
  // `noted`. `before` is the stream's newest row, or null.
  void store_shared(const StepInputs& step, size_t stream, const uint8_t* before, uint8_t* noted) {
    if (!blob_stores_.empty()) reserve_blobs(step);
    for (const Part& part : shared_parts_) {
      const size_t c = part.column;
      const Column& column = columns_[c];
      const Input& input = is_next_obs(c) ? step.next_obs[c - obs_count_] : step.columns[c];
      if (column.blobs) {
        // A next_obs most likely repeats its own obs, and an obs the last next_obs.
        const BlobId like = is_next_obs(c) ? columns_[c - obs_count_].blob_id(noted)
                            : before ? columns_[c < obs_count_ ? obs_count_ + c : c].blob_id(before)
                                     : 0;
        column.blob_id(noted) = column.blobs->add_like(like, input.view(step.row));
      } else if (c < obs_count_ && column.frames->continues(stream, input.at(step.row))) {
        column.frames->repeat(stream, column.ids(noted));
      } else {
        column.frames->store(stream, input.at(step.row), column.ids(noted));
      }
    }
  }

  // The second half: fills a row, but for its header, and its successor. Plain columns that are not
  // given become zeros.
  void pack(const StepInputs& step, const uint8_t* noted, uint8_t* row, uint8_t* successor) const {
    for (const Part& part : obs_parts_) {
      std::memcpy(row + part.offset, step.columns[part.column].at(step.row), part.bytes);
      std::memcpy(successor + part.offset, step.next_obs[part.column].at(step.row), part.bytes);
    }
    for (const Part& part : other_parts_) {
      if (const Input& input = step.columns[part.column]) {
        std::memcpy(row + part.offset, input.at(step.row), part.bytes);
      } else {
        std::memset(row + part.offset, 0, part.bytes);
      }
    }
    for (const Part& part : shared_parts_) {
      std::memmove(row + part.offset, noted + part.offset, part.bytes);
    }
  }

  // Fills the same from a row that was packed earlier.
  void move_packed(const uint8_t* packed, uint8_t* row, uint8_t* successor) const {
    std::memcpy(row, packed, header_);
    std::memcpy(row + after_header_, packed + after_header_, used_ - after_header_);
    std::memcpy(successor, packed_successor(packed), plain_obs_bytes_);
  }

  // Whether a step's plain obs is this successor.
  bool plain_obs_equal(const StepInputs& step, const uint8_t* successor) const {
    for (const Part& part : obs_parts_) {
      const uint8_t* obs = step.columns[part.column].at(step.row);
      if (std::memcmp(obs, successor + part.offset, part.bytes) != 0) return false;
    }
    return true;
  }

  // Whether the rest of its obs, which is stored by now, is the next_obs of the row `before`.
  bool shared_obs_follows(const StepInputs& step, const uint8_t* noted,
                          const uint8_t* before) const {
    for (const Part& part : shared_parts_) {
      if (part.column >= obs_count_) break;
      const Column& obs = columns_[part.column];
      const FrameId* ids = columns_[obs_count_ + part.column].ids(before);
      if (std::memcmp(obs.ids(noted), ids, part.bytes) == 0) continue;
      if (obs.blobs || !obs.frames->equals(ids, step.columns[part.column].at(step.row)))
        return false;
    }
    return true;
  }

  // Replaces those columns of a row that are given. `successor` is needed only for a next_obs.
  // The row shares those new blobs that equal the ones of the row `like`, if there is one.
  void overwrite(const Input* inputs, size_t i, uint8_t* row, uint8_t* successor,
                 const uint8_t* like = nullptr) {
    if (!blob_stores_.empty()) reserve_blobs({inputs, inputs + obs_count_, i});
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Column& column = columns_[c];
      if (!inputs[c]) continue;
      if (column.blobs) {
        const BlobId similar = is_next_obs(c) ? columns_[c - obs_count_].blob_id(row)
                                              : column.blob_id(like ? like : row);
        const BlobId id = column.blobs->add_like(similar, inputs[c].view(i));
        column.blobs->release(std::exchange(column.blob_id(row), id));
        continue;
      }
      if (!column.frames) {
        uint8_t* value = (in_successor(c) ? successor : row) + column.offset;
        std::memcpy(value, inputs[c].at(i), column.stored_bytes);
        continue;
      }
      FrameId ids[kMaxStack];
      column.frames->store_like(column.ids(row), inputs[c].at(i), ids);
      column.frames->release(column.ids(row));
      std::copy_n(ids, column.frames->layout().stack, column.ids(row));
    }
  }

  void release(const uint8_t* row) {
    if (shared_parts_.empty()) return;
    for (const Column& column : columns_) {
      if (column.frames) column.frames->release(column.ids(row));
      if (column.blobs) column.blobs->release(column.blob_id(row));
    }
  }

  // Copies next_obs from the rows `ends` and their `successors`, and all else from `starts`, to the
  // positions from `first` on in `outputs`: one array for each column, or null to skip it.
  void copy_out(const uint8_t* const* starts, const uint8_t* const* ends,
                const uint8_t* const* successors, size_t count, uint8_t* const* outputs,
                size_t first) const {
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Column& column = columns_[c];
      if (!column.frames && outputs[c]) {
        const size_t bytes = column.value_bytes;
        const auto rows = !is_next_obs(c) ? starts : column.blobs ? ends : successors;
        copier_for(bytes)(rows, count, column.offset, bytes, outputs[c] + first * bytes);
      } else if (column.frames && !is_next_obs(c)) {
        copy_frames(c, starts, ends, count, outputs, first);
      }
    }
  }

  // Copies observations to the positions from `first` on in `outputs`: one array for each obs leaf,
  // or null to skip it. Each is its row's next_obs if it comes with a successor, and else its obs.
  void copy_observations(const Outcome* sources, size_t count, uint8_t* const* outputs,
                         size_t first) const {
    const uint8_t* plain[kBlock];
    for (size_t i = 0; i < count; ++i) {
      plain[i] = sources[i].successor ? sources[i].successor : sources[i].row;
    }
    for (size_t c = 0; c < obs_count_; ++c) {
      if (!outputs[c]) continue;
      const size_t bytes = columns_[c].value_bytes;
      uint8_t* out = outputs[c] + first * bytes;
      if (columns_[c].is_plain()) {
        copier_for(bytes)(plain, count, columns_[c].offset, bytes, out);
        continue;
      }
      FrameStore::Read reads[kBlock];
      for (size_t i = 0; i < count; ++i) {
        const Column& column = columns_[sources[i].successor ? obs_count_ + c : c];
        reads[i] = {column.ids(sources[i].row), out + i * bytes};
        if (column.blobs) std::memcpy(out + i * bytes, sources[i].row + column.offset, bytes);
      }
      if (columns_[c].frames) columns_[c].frames->gather(reads, count);
    }
  }

  void clear() {
    for (const auto& store : stores_) store->clear();
    for (const auto& store : blob_stores_) store->clear();
  }

  // Loading: counts a row's references, and then checks the frames' totals. The loader has put
  // valid ids of blobs into the row.
  void adopt(const uint8_t* row) {
    for (const Column& column : columns_) {
      if (column.frames) column.frames->adopt(column.ids(row));
      if (column.blobs) column.blobs->share(column.blob_id(row));
    }
  }
  void finish_load() {
    for (const auto& store : stores_) store->finish_load();
  }

 private:
  static constexpr size_t kMaxStack = 1024;  // Frames refuses a taller one.

  // What packing needs to know of a column.
  struct Part {
    size_t column, offset, bytes;
  };

  // A column that has the leaf's store, if it needs one, but no place yet.
  Column new_store(const Leaf& leaf, size_t streams, size_t max_observations) {
    Column column;
    if (leaf.any_length) {
      column.blobs = blob_stores_.emplace_back(std::make_unique<BlobStore>(folder_)).get();
    } else if (!leaf.is_plain()) {
      stores_.push_back(std::make_unique<FrameStore>(leaf.frames, leaf.compress, streams,
                                                     max_observations, folder_));
      column.frames = stores_.back().get();
    }
    return column;
  }

  Column place(const Leaf& leaf, Column column) {
    static_assert(alignof(FrameId) == alignof(BlobId));
    column.offset = leaf.is_plain() ? stride_ : round_up(stride_, alignof(FrameId));
    column.value_bytes = column.blobs ? sizeof(BlobId) : leaf.bytes;
    column.stored_bytes = column.frames ? leaf.frames.stack * sizeof(FrameId) : column.value_bytes;
    stride_ = column.offset + column.stored_bytes;
    return column;
  }

  void reserve_blobs(const StepInputs& step) {
    const auto size = [&](const Input& input) { return input ? input.view(step.row).size() : 0; };
    for (const Part& part : shared_parts_) {
      const size_t c = part.column;
      if (!columns_[c].blobs || is_next_obs(c)) continue;
      const size_t after = c < obs_count_ ? size(step.next_obs[c]) : 0;
      columns_[c].blobs->reserve(2, size(step.columns[c]) + after);
    }
  }

  // Reads obs and next_obs in turns, so that the frames they share are decoded once.
  void copy_frames(size_t c, const uint8_t* const* starts, const uint8_t* const* ends, size_t count,
                   uint8_t* const* outputs, size_t first) const {
    FrameStore::Read reads[2 * kBlock];
    size_t total = 0;
    const auto read = [&](size_t index, const uint8_t* row, size_t position) {
      if (!outputs[index]) return;
      const Column& column = columns_[index];
      reads[total++] = {column.ids(row), outputs[index] + position * column.value_bytes};
    };
    for (size_t i = 0; i < count; ++i) {
      read(c, starts[i], first + i);
      if (c < obs_count_) read(obs_count_ + c, ends[i], first + i);
    }
    if (total > 0) columns_[c].frames->gather(reads, total);
  }

  ScratchFolder* folder_;  // Null if the stores are in memory.
  std::vector<Column> columns_;
  std::vector<Part> obs_parts_, other_parts_, shared_parts_;  // The first two are the plain ones.
  std::vector<std::unique_ptr<FrameStore>> stores_;
  std::vector<std::unique_ptr<BlobStore>> blob_stores_;
  size_t obs_count_;
  size_t plain_obs_bytes_ = 0;
  size_t header_ = 0;
  size_t after_header_ = 0;  // Past the number of the copy too.
  size_t used_ = 0;
  size_t stride_ = 0;
};

}  // namespace ecore::replay
