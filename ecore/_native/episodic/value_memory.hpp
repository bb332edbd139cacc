// Values over keyed LRU tables: episodic control, count-based exploration and the dictionary.
//
// Layout: one ValueColumns beside each of the engine's tables, and one store of blobs for them all.
// Invariants: an insertion sets every column of its slot. A slot with no entry holds only empty
// blobs. A read finishes a chunk's searches before it counts any use, so a backend that fails
// leaves that chunk's LRU order as it was.
// Complexity: O(k) a row and table, beside the engine's matching and searching.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "base/blob_store.hpp"
#include "episodic/column_inputs.hpp"
#include "episodic/entries.hpp"
#include "episodic/filters.hpp"
#include "episodic/kernel.hpp"
#include "episodic/keyed_tables.hpp"
#include "episodic/value_columns.hpp"

namespace ecore::episodic {

enum class Update { max, mean, replace, step };

struct ValueRules {
  Update update = Update::max;
  double step = 1;           // For Update::step.
  double internal_step = 0;  // 0 for a memory with no internal values.
  size_t num_flags = 0;
  std::vector<size_t> user_widths;   // The bytes in a row of each of the user's columns.
  std::vector<size_t> blob_columns;  // The columns whose rows are ids of blobs.
  bool payload_follows_max = false;  // A write that does not raise the value leaves the user's.
  Kernel kernel;
  size_t k = 1;
  double empty_value = 0;
  bool match_suffices = true;  // If not, an estimate averages the neighbours even on a match.
};

// One of each per row. All but the values are null where the memory has no such column.
struct WrittenValues {
  const double* values = nullptr;
  const double* internals = nullptr;
  const int64_t* flagged = nullptr;
  ColumnInputs user_columns;
};

// Where a read reports. All but `values` may be null, and a lookup leaves `matched` alone.
struct ValueOutputs {
  double* values = nullptr;
  double* counts = nullptr;
  uint8_t* matched = nullptr;
  double* flags = nullptr;
};

// Where a query reports, k places to a row. `payloads` may be null. It takes the rows of the first
// of the user's columns.
struct NeighborLists {
  double* distances = nullptr;
  int64_t* handles = nullptr;
  float* keys = nullptr;
  double* values = nullptr;
  uint8_t* payloads = nullptr;
};

class ValueMemory {
 public:
  ValueMemory(KeyedTables& tables, const ValueRules& rules) : tables_(tables), rules_(rules) {
    const size_t internal = rules.internal_step > 0 ? sizeof(double) : 0;
    std::vector<size_t> widths{sizeof(double), internal, sizeof(int64_t), rules.num_flags};
    widths.insert(widths.end(), rules.user_widths.begin(), rules.user_widths.end());
    for (size_t t = 0; t < tables.num_tables(); ++t)
      columns_.emplace_back(tables.capacity(), widths);
  }

  const BlobStore& blobs() const { return blobs_; }
  KeyedTables& tables() { return tables_; }
  double& value(Entry entry) { return columns_[entry.table].value(entry.slot); }

  size_t nbytes() const {
    size_t total = blobs_.nbytes();
    for (const ValueColumns& columns : columns_) total += columns.nbytes();
    return total;
  }

  void clear() {
    tables_.clear();
    for (ValueColumns& columns : columns_) columns.clear();
    blobs_.clear();
  }

  void write(const Rows& rows, const WrittenValues& in, bool merge, int64_t* handles) {
    const auto reserve = [&](size_t row, size_t table) {
      columns_[table].grow(tables_[table].extent_after(1));
      reserve_blobs(in.user_columns, row);
    };
    tables_.write(rows, merge, reserve, [&](size_t row, Entry entry, Placement placement) {
      ValueColumns& columns = columns_[entry.table];
      handles[row] = tables_.handle(entry);
      if (placement == Placement::matched) {
        const bool raised = update(columns, entry.slot, in, row);
        if (!raised && rules_.payload_follows_max) return;
      } else {
        start(columns, entry.slot, in, row);
      }
      store(columns, entry.slot, in.user_columns, row);
    });
  }

  // Skips stale handles, and returns how many entries went.
  size_t remove(const int64_t* handles, size_t count) {
    const auto release = [&](Entry entry) {
      for (const size_t column : rules_.blob_columns) {
        blobs_.release(std::exchange(columns_[entry.table].blob(column, entry.slot), 0));
      }
    };
    return remove_all(tables_, handles, count, [](Entry) {}, release);
  }

  // One reading per row, from its match alone. A miss reads NaN.
  void lookup(const Rows& rows, bool touch, const ValueOutputs& out) {
    tables_.for_each_read_chunk(rows, 0, [&](size_t start, const Rows& chunk) {
      const Found found = tables_.find(chunk, Seek::match, 1);
      for (size_t row = 0; row < chunk.count; ++row) {
        const int64_t match = found.match(row);
        const double weight = 1;
        const Sources sources{&match, &weight, size_t{match != kNoSlot}, weight};
        report(columns_[chunk.table_of(row)], sources, std::nan(""), out, start + row);
        if (touch) tables_.touch(chunk, found, row);
      }
    });
  }

  // One reading per row and table: the match, else the neighbours' mean, else the empty value.
  void estimate(const Rows& rows, bool touch, const ValueOutputs& out) {
    const size_t width = tables_.num_tables(), k = std::clamp<size_t>(tables_.size(), 1, rules_.k);
    const Seek seek = rules_.match_suffices ? Seek::match_or_neighbors : Seek::neighbors;
    std::vector<Found> found(width);
    std::vector<double> weights(k);
    tables_.for_each_read_chunk(rows, k, [&](size_t start, Rows chunk) {
      tables_.find_in_every_table(chunk, seek, k, found.data());
      for (chunk.table = 0; chunk.table < width; ++chunk.table) {
        const Found& here = found[chunk.table];
        for (size_t row = 0; row < chunk.count; ++row) {
          const size_t at = (start + row) * width + chunk.table;
          estimate_row(columns_[chunk.table], here, row, weights.data(), out, at);
          if (touch) tables_.touch(chunk, here, row);
        }
      }
    });
  }

  void query(Rows rows, size_t k, const Restriction& restriction, bool touch,
             const NeighborLists& out) {
    if (restriction.per_row) return query_listed(rows, k, restriction, touch, out);
    const Filters filters(tables_, restriction);
    rows.filters = filters.by_table();
    tables_.for_each_read_chunk(rows, k, [&](size_t start, const Rows& chunk) {
      const Found found = tables_.find(chunk, Seek::neighbors, k);
      for (size_t row = 0; row < chunk.count; ++row) {
        const size_t at = (start + row) * k, count = found.count(row);
        std::copy_n(found.distances(row), count, out.distances + at);
        for (size_t j = 0; j < count; ++j) {
          list({chunk.table_of(row), static_cast<Slot>(found.slots(row)[j])}, out, at + j);
        }
        pad(out, at + count, k - count);
        if (touch) tables_.touch(chunk, found, row);
      }
    });
  }

  // Copies out one column's rows. Throws std::out_of_range for a stale handle.
  void gather(size_t column, const int64_t* handles, size_t count, uint8_t* out) {
    const size_t bytes = columns_[0].width(column);
    const size_t live = for_each_row(column, handles, count, [=](size_t i, const uint8_t* row) {
      copy_row(row, bytes, out + i * bytes);
    });
    for (size_t i = 0; live < count && i < count; ++i) live_entry(tables_, handles[i]);
    // Another thread may have mended the handles since, and a row is still unwritten.
    if (live < count) live_entry(tables_, kNoHandle);
  }

  // Overwrites some columns' rows, skipping stale handles, and returns how many were live. If it
  // throws, the earlier entries have all their new values, and the others have none.
  size_t scatter(const int64_t* handles, size_t count, ColumnInputs inputs) {
    if (inputs.count == 1 && !inputs.first->blobs)
      return scatter_rows(handles, count, *inputs.first);
    return for_each_live(tables_, handles, count, [&](size_t row, Entry entry) {
      columns_[entry.table].grow(entry.slot + 1);  // When loading, the keys come first.
      reserve_blobs(inputs, row);
      store(columns_[entry.table], entry.slot, inputs, row);
    });
  }

 private:
  // The entries that a reading averages.
  struct Sources {
    const int64_t* slots;
    const double* weights;
    size_t count;
    double total;
  };

  // Most columns hold one number, which a copy of fixed size moves without a call.
  static void copy_row(const uint8_t* from, size_t bytes, uint8_t* to) {
    if (bytes == 8) {
      std::memcpy(to, from, 8);
    } else if (bytes == 4) {
      std::memcpy(to, from, 4);
    } else {
      std::copy_n(from, bytes, to);
    }
  }

  // Fast path: one column of a fixed width, such as the values.
  size_t scatter_rows(const int64_t* handles, size_t count, ColumnInput input) {
    const size_t bytes = columns_[0].width(input.column);
    return for_each_row(input.column, handles, count, [=](size_t i, uint8_t* row) {
      copy_row(input.rows + i * bytes, bytes, row);
    });
  }

  // As for_each_live, with each entry's row of one column. It looks a table's arrays up once for a
  // run of its handles, since the compiler must assume that any write of bytes has moved them.
  template <class Visit>
  size_t for_each_row(size_t column, const int64_t* handles, size_t count, Visit visit) {
    const HandleBits bits = tables_.handle_bits();
    const size_t bytes = columns_[0].width(column);
    size_t live = 0;
    for (size_t i = 0; i < count;) {
      const size_t table = bits.decode(handles[i]).table;
      if (table >= columns_.size()) {
        ++i;
        continue;
      }
      const size_t extent = tables_[table].extent();
      columns_[table].grow(extent);  // When loading, the keys come first.
      const int64_t* issued = tables_[table].handles();
      uint8_t* rows = columns_[table].row(column, 0);
      do {
        const int64_t handle = handles[i];
        const auto slot = static_cast<size_t>(bits.decode(handle).slot);
        if (handle < 0 || slot >= extent || issued[slot] != handle) continue;
        visit(i, rows + slot * bytes);
        ++live;
      } while (++i < count && bits.decode(handles[i]).table == table);
    }
    return live;
  }

  // After this, store() cannot fail for that row.
  void reserve_blobs(ColumnInputs inputs, size_t row) {
    if (rules_.blob_columns.empty()) return;
    size_t bytes = 0;
    for (const ColumnInput& input : inputs) bytes += input.blobs ? input.blobs[row].size() : 0;
    blobs_.reserve(inputs.count, bytes);
  }

  void store(ValueColumns& columns, Slot slot, ColumnInputs inputs, size_t row) {
    for (const auto& [column, rows, blobs] : inputs) {
      if (blobs) {
        blobs_.assign(columns.blob(column, slot), blobs[row]);
      } else {
        const size_t bytes = columns.width(column);
        copy_row(rows + row * bytes, bytes, columns.row(column, slot));
      }
    }
  }

  // old + (target - old) * step, even where that difference overflows.
  static double moved(double old, double target, double step) {
    const double gap = target - old;
    return std::isfinite(gap) ? old + step * gap : (1 - step) * old + step * target;
  }

  void start(ValueColumns& columns, Slot slot, const WrittenValues& in, size_t row) const {
    columns.value(slot) = in.values[row];
    columns.count(slot) = 1;
    if (in.internals) columns.internal(slot) = in.internals[row];
    if (in.flagged) {
      std::fill_n(columns.flags(slot), rules_.num_flags, 0);
      columns.flags(slot)[in.flagged[row]] = 1;
    }
  }

  // Returns whether the value rose.
  bool update(ValueColumns& columns, Slot slot, const WrittenValues& in, size_t row) const {
    const double old = columns.value(slot);
    columns.value(slot) = merged(old, in.values[row], ++columns.count(slot));
    if (in.internals) {
      double& internal = columns.internal(slot);
      internal = moved(internal, in.internals[row], rules_.internal_step);
    }
    const bool raised = columns.value(slot) > old;
    if (in.flagged && raised) columns.flags(slot)[in.flagged[row]] = 1;
    return raised;
  }

  double merged(double old, double value, int64_t count) const {
    switch (rules_.update) {
      case Update::max:
        return std::max(old, value);
      case Update::mean:
        if (std::isfinite(value - old)) return old + (value - old) / static_cast<double>(count);
        return moved(old, value, 1 / static_cast<double>(count));
      case Update::step:
        return moved(old, value, rules_.step);
      case Update::replace:
        break;
    }
    return value;
  }

  void estimate_row(ValueColumns& columns, const Found& found, size_t row, double* weights,
                    const ValueOutputs& out, size_t at) const {
    const int64_t match = found.match(row);
    Sources sources{&match, weights, 1, 1};
    if (match != kNoSlot) {
      weights[0] = 1;
    } else {
      sources.slots = found.slots(row);
      sources.count = found.count(row);
      sources.total = rules_.kernel.weights(found.distances(row), sources.count, weights);
    }
    report(columns, sources, rules_.empty_value, out, at);
    if (out.matched) out.matched[at] = match != kNoSlot;
  }

  void report(ValueColumns& columns, const Sources& from, double no_value, const ValueOutputs& out,
              size_t at) const {
    const auto mean = [&](double if_none, auto read) {
      if (from.count == 0) return if_none;
      return weighted_mean(from.weights, from.count, from.total,
                           [&](size_t j) { return static_cast<double>(read(from.slots[j])); });
    };
    out.values[at] = mean(no_value, [&](int64_t slot) { return columns.total(slot); });
    if (out.counts) out.counts[at] = mean(0, [&](int64_t slot) { return columns.count(slot); });
    for (size_t flag = 0; out.flags && flag < rules_.num_flags; ++flag) {
      out.flags[at * rules_.num_flags + flag] =
          mean(0, [&](int64_t slot) { return columns.flags(slot)[flag]; });
    }
  }

  void query_listed(const Rows& rows, size_t k, const Restriction& restriction, bool touch,
                    const NeighborLists& out) {
    const double ceiling = knn::Filter::ceiling_for(restriction.radius);
    const size_t width = restriction.count, rows_per_poll = 1 + kEntriesPerPoll / (width + k);
    Ranked ranked;
    for (size_t row = 0; row < rows.count; ++row) {
      const size_t table = rows.table_of(row), at = row * k;
      rank_listed(tables_, table, rows.keys + row * tables_.dim(), restriction.among + row * width,
                  width, ceiling, k, ranked);
      for (size_t j = ranked.size(); j-- > 0;) {
        out.distances[at + j] = ranked[j].first;
        list({table, ranked[j].second}, out, at + j);
        if (touch) tables_[table].touch(ranked[j].second);
      }
      pad(out, at + ranked.size(), k - ranked.size());
      if ((row + 1) % rows_per_poll == 0) tables_.poll();
    }
  }

  void list(Entry entry, const NeighborLists& out, size_t at) {
    ValueColumns& columns = columns_[entry.table];
    const size_t dim = tables_.dim();
    out.handles[at] = tables_.handle(entry);
    out.values[at] = columns.total(entry.slot);
    std::copy_n(tables_.key(entry), dim, out.keys + at * dim);
    if (!out.payloads) return;
    const size_t bytes = columns.width(kFirstUserColumn);
    std::copy_n(columns.row(kFirstUserColumn, entry.slot), bytes, out.payloads + at * bytes);
  }

  void pad(const NeighborLists& out, size_t at, size_t count) const {
    const size_t dim = tables_.dim();
    std::fill_n(out.distances + at, count, std::numeric_limits<double>::infinity());
    std::fill_n(out.handles + at, count, kNoHandle);
    std::fill_n(out.values + at, count, 0.0);
    std::fill_n(out.keys + at * dim, count * dim, 0.0f);
    if (!out.payloads) return;
    const size_t bytes = rules_.user_widths.front();
    std::fill_n(out.payloads + at * bytes, count * bytes, 0);
  }

  KeyedTables& tables_;
  ValueRules rules_;
  std::vector<ValueColumns> columns_;
  BlobStore blobs_;
};

}  // namespace ecore::episodic
