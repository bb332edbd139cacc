// The one engine under every episodic memory: keyed LRU tables, one per action, over any backend.
//
// A call matches its rows by hash, searches for the misses of all its tables in one Trip, and
// finishes natively.
// Invariants: a batch has the effect of its rows taken one by one. The Host is called only while
// the state is whole, so it may fail, or run a signal handler that saves the memory.
// Complexity: O(dim) a row, plus its search. A write with a threshold also compares each miss with
// the rows just inserted, which its search could not see: at most kSearchedWriteRows of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "episodic/host.hpp"
#include "episodic/keyed_table.hpp"
#include "episodic/recent_searches.hpp"
#include "episodic/rows.hpp"
#include "episodic/trip.hpp"
#include "knn/distance.hpp"

namespace ecore::episodic {

enum class Seek { match, match_or_neighbors, neighbors };

// An insertion into a slot that was in use has evicted its entry.
enum class Placement { matched, inserted };

class KeyedTables {
 public:
  // While it lasts, the tables that expect many writes put off their upkeep, to do it in bulk.
  class Bulk {
   public:
    explicit Bulk(KeyedTables& tables) : tables_(tables) {}
    Bulk(const Bulk&) = delete;

    ~Bulk() {
      for (const size_t table : waiting_) tables_[table].store().stop_awaiting();
    }

    void expect(size_t table, size_t writes) {
      if (!tables_[table].store().suits_waiting(writes)) return;
      waiting_.push_back(table);
      tables_[table].store().await(writes);
    }

    // Takes each write's table, or null if all go to `table`.
    void expect(const int64_t* owners, size_t table, size_t count) {
      if (!owners) return expect(table, count);
      if (count < KeyStore::kMinBulk) return;
      std::vector<size_t> writes(tables_.num_tables());
      for (size_t i = 0; i < count; ++i) ++writes[owners[i]];
      for (size_t t = 0; t < writes.size(); ++t) expect(t, writes[t]);
    }

    void finish() {
      for (const size_t table : waiting_) {
        tables_[table].store().stop_awaiting();
        tables_.flush(table);
      }
    }

   private:
    KeyedTables& tables_;
    std::vector<size_t> waiting_;
  };

  // The stores must be empty, alike in shape, and outlive this. `threshold` is a plain distance.
  // Without `matches`, every row must be inserted, and every read must seek only neighbours.
  KeyedTables(const std::vector<KeyStore*>& stores, double threshold, bool matches, Host host)
      : dim_(stores[0]->dim()),
        threshold_(threshold),
        match_ceiling_(knn::Filter::ceiling_for(threshold)),
        host_(host),
        bits_{bits_for(stores[0]->capacity()), bits_for(stores.size())} {
    tables_.reserve(stores.size());
    for (KeyStore* store : stores) {
      const auto prefix = static_cast<int64_t>(tables_.size() << bits_.slot);
      tables_.emplace_back(*store, prefix, bits_.slot + bits_.table, matches);
      store->share_basis_with(*stores[0]);
    }
  }

  size_t num_tables() const { return tables_.size(); }
  size_t dim() const { return dim_; }
  size_t capacity() const { return tables_[0].capacity(); }
  size_t size() const { return size_; }
  bool has_ids() const { return size_ > 0 && has_ids_; }
  KeyedTable& operator[](size_t table) { return tables_[table]; }
  const KeyedTable& operator[](size_t table) const { return tables_[table]; }

  size_t nbytes() const {
    size_t total = recent_ ? recent_->nbytes() : 0;
    for (const KeyedTable& table : tables_) total += table.nbytes();
    return total;
  }

  HandleBits handle_bits() const { return bits_; }
  int64_t handle(Entry entry) const { return tables_[entry.table].handle(entry.slot); }
  const float* key(Entry entry) const { return tables_[entry.table].key(entry.slot); }

  // The slot is kNoSlot if the handle is stale, or is no handle at all.
  Entry locate(int64_t handle) const {
    const Entry entry = bits_.decode(handle);
    const bool exists = entry.table < num_tables() && tables_[entry.table].live(entry.slot);
    return exists && this->handle(entry) == handle ? entry : Entry{0, kNoSlot};
  }

  // Each row's match or its k nearest neighbours, as `seek` says. Changes nothing.
  Found find(const Rows& rows, Seek seek, size_t k) {
    Found found;
    find_in_tables(rows, 1, seek, k, &found);
    return found;
  }

  // As find(), for the same rows in each table. `found` has one place for each.
  void find_in_every_table(Rows rows, Seek seek, size_t k, Found* found) {
    rows.tables = nullptr;
    rows.table = 0;
    find_in_tables(rows, num_tables(), seek, k, found);
  }

  // Whether this table's store may be searched directly, in place of find().
  bool is_native(size_t table) { return !host_.routes() && tables_[table].store().indexed(); }

  // Counts what a row found as used: its match, or its neighbours with the nearest last.
  void touch(const Rows& rows, const Found& found, size_t row) {
    KeyedTable& table = tables_[rows.table_of(row)];
    for (size_t j = found.count(row); j-- > 0;) table.touch(static_cast<Slot>(found.slots(row)[j]));
    if (found.match(row) != kNoSlot) table.touch(found.match(row));
  }

  // Matches or inserts each row in turn, so that a failure leaves whole rows. For each row:
  //   before_row(row, table) reserves what the caller needs, and is the last call that may throw;
  //   on_row(row, Entry, Placement) fills the caller's columns, which may hold an evicted entry's.
  // Without `merge`, all rows insert. Where `leads_on` flags a row, the next row is part of the
  // same step: both are written in one chunk, and the first reserves for both.
  template <class BeforeRow, class OnRow>
  void write(const Rows& rows, bool merge, BeforeRow before_row, OnRow on_row,
             const uint8_t* leads_on = nullptr) {
    require_same_identity(rows);
    const bool searches = merge && !rows.ids && threshold_ > 0;
    const size_t length = searches ? kSearchedWriteRows : kHashedWriteRows;
    Bulk bulk(*this);
    if (!searches) bulk.expect(rows.tables, rows.table, rows.count);
    for (size_t start = 0, count = 0; start < rows.count; start += count) {
      if (start > 0) poll();
      count = std::min(length, rows.count - start);
      count += leads_on && leads_on[start + count - 1];
      const Rows chunk = rows.slice(start, count, dim_);
      const Found before = searches ? find(chunk, Seek::match, 1) : Found();
      std::vector<Entry> inserted;
      if (searches) inserted.reserve(count);
      for (size_t row = 0, reserved = 0; row < count; ++row, --reserved) {
        Slot match = merge ? hashed_match(chunk, row) : kNoSlot;
        if (searches && match == kNoSlot) {
          match = nearby_match(chunk.slice(row, 1, dim_), before.match(row), inserted);
        }
        if (reserved == 0) {
          reserved = 1 + (leads_on && leads_on[start + row]);
          tables_[chunk.table_of(row)].reserve(reserved, 0, rows.ids != nullptr);
          before_row(start + row, chunk.table_of(row));
        }
        const auto [entry, placement] = place(chunk, row, match);
        on_row(start + row, entry, placement);
        if (searches && match == kNoSlot) inserted.push_back(entry);
      }
      for (size_t row = 0; row < count; ++row) flush(chunk.table_of(row));
    }
    bulk.finish();
  }

  // Inserts one row that has no id, without the cost of setting up a batch. Just before that, once
  // it cannot fail, it calls when_sure(), which must not throw.
  template <class WhenSure>
  void insert(const Rows& row, WhenSure when_sure) {
    tables_[row.table_of(0)].reserve(1, 0, false);
    when_sure();
    place(row, 0, kNoSlot);
    flush(row.table_of(0));
  }

  // As KeyedTable::restore.
  void restore(size_t table, const Rows& rows, const int64_t* generations) {
    tables_[table].restore(rows.keys, rows.ids, generations, rows.count);
    has_ids_ = rows.ids != nullptr;
    size_ += rows.count;
    flush(table);
  }

  // Calls visit(first row, chunk), and polls between chunks. They are short enough that holding k
  // neighbours a row from every table takes little memory, however long the batch is.
  template <class Visit>
  void for_each_read_chunk(const Rows& rows, size_t k, Visit visit) {
    const size_t neighbors =
        std::clamp<size_t>(std::min(k, capacity()) * num_tables(), 1, size_ + 1);
    const size_t length = std::clamp<size_t>(kReadNeighbors / neighbors, 1, kReadRows);
    for (size_t start = 0; start < rows.count; start += length) {
      if (start > 0) poll();
      visit(start, rows.slice(start, length, dim_));
    }
  }

  // After this, each of these entries can be moved once without failing.
  void reserve_moves(const std::vector<Entry>& entries) {
    std::vector<size_t> moves(num_tables());
    for (const Entry& entry : entries) ++moves[entry.table];
    for (size_t t = 0; t < moves.size(); ++t) {
      if (moves[t] > 0) tables_[t].reserve(0, moves[t], has_ids());
    }
  }

  // It needs a reservation. The next search sees the move.
  // Call flush() after a batch, or that search does its work.
  void move_key(Entry entry, const float* key) {
    host_.note_change();
    tables_[entry.table].move_key(entry.slot, key);
  }

  // If it throws, nothing has changed. Call flush() after a batch, as for moves.
  void remove(Entry entry) {
    tables_[entry.table].remove(entry.slot);
    host_.note_change();
    --size_;
  }

  // It polls if the table's index is rebuilt.
  void flush(size_t table) {
    tables_[table].store().flush([this] { return poll(), 0; });
  }

  void flush() {
    for (KeyedTable& table : tables_) table.store().flush();
  }

  void clear(size_t table, Room room = Room::given_back) {
    host_.note_change();
    size_ -= tables_[table].size();
    tables_[table].clear(room);
    recent_.reset();
  }

  void clear() {
    for (size_t table = 0; table < num_tables(); ++table) clear(table);
  }

  // Lets the host handle signals.
  void poll() { host_.poll(); }

 private:
  static constexpr size_t kReadRows = 1024;
  static constexpr size_t kReadNeighbors = 1 << 20;
  static constexpr size_t kHashedWriteRows = 4096;
  static constexpr size_t kSearchedWriteRows = 256;

  // A row that its hash did not settle.
  struct OpenRow {
    size_t pass;
    size_t row;
    bool searched;  // If not, a recent search was recalled.
  };

  void require_same_identity(const Rows& rows) const {
    if (rows.count == 0 || size_ == 0 || has_ids_ == (rows.ids != nullptr)) return;
    throw std::invalid_argument(has_ids_ ? "ids are required: this memory was written with ids"
                                         : "ids must be None: this memory was written without ids");
  }

  bool within_threshold(double squared) const { return squared <= match_ceiling_; }

  Slot hashed_match(const Rows& rows, size_t row) const {
    const KeyedTable& table = tables_[rows.table_of(row)];
    return rows.ids ? table.find_id(rows.ids[row]) : table.find_key(rows.keys + row * dim_);
  }

  // One row's match by distance, given its match from before these entries were inserted.
  Slot nearby_match(const Rows& row, Slot earlier, const std::vector<Entry>& inserted) {
    const size_t table = row.table_of(0);
    const auto ranked = [&](Slot slot) {
      return std::pair{knn::squared_distance(row.keys, key({table, slot}), dim_), slot};
    };
    auto best = earlier == kNoSlot ? std::pair{HUGE_VAL, kNoSlot} : ranked(earlier);
    for (const Entry& entry : inserted) {
      if (entry.table != table) continue;
      // The earlier match was evicted, and only a new search can tell the runner-up.
      if (entry.slot == earlier) {
        try {
          return find(row, Seek::match, 1).match(0);
        } catch (const std::bad_alloc&) {
          // This may be the middle of a step, which must not fail. A scan needs no memory.
          for (size_t slot = 0; slot < tables_[table].extent(); ++slot) {
            if (tables_[table].live(slot)) best = std::min(best, ranked(static_cast<Slot>(slot)));
          }
          break;
        }
      }
      best = std::min(best, ranked(entry.slot));
    }
    return within_threshold(best.first) ? best.second : kNoSlot;
  }

  std::pair<Entry, Placement> place(const Rows& rows, size_t row, Slot match) {
    host_.note_change();
    const size_t index = rows.table_of(row);
    KeyedTable& table = tables_[index];
    const float* key = rows.keys + row * dim_;
    if (match != kNoSlot) {
      table.touch(match);
      if (rows.ids) table.move_key(match, key);
      return {{index, match}, Placement::matched};
    }
    const bool full = table.size() == table.capacity();
    const Slot slot = table.insert(key, rows.ids ? rows.ids + row : nullptr);
    has_ids_ = rows.ids != nullptr;
    size_ += !full;
    return {{index, slot}, Placement::inserted};
  }

  // Makes `passes` passes over the rows, each in the next table and into the next Found.
  void find_in_tables(const Rows& rows, size_t passes, Seek seek, size_t k, Found* found) {
    if (rows.ids) require_same_identity(rows);
    const bool wants_match = seek != Seek::neighbors;
    // Tables with ids hash only those, so a key alone finds its match by a search.
    const bool by_hash = wants_match && (rows.ids || !has_ids());
    const bool by_distance = wants_match && !rows.ids && (threshold_ > 0 || has_ids());
    // A read that stops at a match expects states to recur, so its searches are worth remembering.
    const bool remembers = seek == Seek::match_or_neighbors;
    if (seek == Seek::match) k = 1;

    std::vector<OpenRow> open;
    std::vector<size_t> unknown;
    Trip trip(tables_, host_);
    Rows here = rows;
    for (size_t pass = 0; pass < passes; ++pass, ++here.table) {
      Found& result = found[pass];
      result.rows_.assign(rows.count, {});
      result.resize(0);
      unknown.clear();
      for (size_t row = 0; row < rows.count; ++row) {
        if (by_hash) result.rows_[row].match = hashed_match(here, row);
        const bool settled = result.match(row) != kNoSlot || (seek == Seek::match && !by_distance);
        if (settled || candidates(here, row) == 0) continue;
        const bool searched = !(remembers && recall(here, row, k, result));
        open.push_back({pass, row, searched});
        if (searched) unknown.push_back(row);
      }
      gather(here, unknown, seek, k, result, trip);
    }
    trip.make();

    for (const auto [pass, row, searched] : open) {
      here.table = rows.table + pass;
      Found& all = found[pass];
      Found::Row& result = all.rows_[row];
      if (searched) drop_padding(here, all, row);
      if (searched && remembers) remember(here, row, k, all);
      if (by_distance && result.count > 0 && within_threshold(all.distances(row)[0])) {
        result.match = static_cast<Slot>(all.slots(row)[0]);
      }
      if (seek == Seek::match || result.match != kNoSlot) result.count = 0;
    }
  }

  // How many entries may be a row's neighbours.
  size_t candidates(const Rows& rows, size_t row) const {
    const size_t table = rows.table_of(row), size = tables_[table].size();
    return rows.filters ? rows.filters[table].allowed_of(size) : size;
  }

  // An approximate backend may return too few neighbours, and only a native one heeds a ceiling.
  void drop_padding(const Rows& rows, Found& found, size_t row) const {
    const size_t table = rows.table_of(row);
    const double ceiling = rows.filters ? rows.filters[table].ceiling : knn::Filter::kNoCeiling;
    size_t kept = 0;
    while (kept < found.count(row) && tables_[table].live(found.slots(row)[kept]) &&
           found.distances(row)[kept] <= ceiling) {
      ++kept;
    }
    found.rows_[row].count = kept;
  }

  void remember(const Rows& rows, size_t row, size_t k, const Found& found) {
    const size_t table = rows.table_of(row);
    if (found.count(row) < k || !RecentSearches::pays(tables_[table].size(), dim_, k)) return;
    if (!recent_ || recent_->k() != k) {
      recent_ = std::make_unique<RecentSearches>(num_tables(), dim_, k);
    }
    recent_->remember(rows.keys + row * dim_, table, tables_[table], found.distances(row),
                      found.slots(row));
  }

  bool recall(const Rows& rows, size_t row, size_t k, Found& found) {
    if (!recent_ || recent_->k() != k) return false;
    const size_t table = rows.table_of(row), start = found.slots_.size();
    found.resize(start + k);
    const bool known = recent_->recall(rows.keys + row * dim_, table, tables_[table],
                                       &found.distances_[start], &found.slots_[start]);
    if (known) {
      found.rows_[row] = {kNoSlot, start, k};
    } else {
      found.resize(start);
    }
    return known;
  }

  // Adds the listed rows to the trip, as one search per table. `found` must not grow afterwards.
  void gather(const Rows& rows, std::vector<size_t>& listed, Seek seek, size_t k, Found& found,
              Trip& trip) {
    if (rows.tables) {
      std::stable_sort(listed.begin(), listed.end(),
                       [&](size_t a, size_t b) { return rows.tables[a] < rows.tables[b]; });
    }
    size_t end = found.slots_.size();
    for (const size_t row : listed) {
      found.rows_[row] = {kNoSlot, end, std::min(k, candidates(rows, row))};
      end += found.count(row);
    }
    found.resize(end);
    for (const size_t row : listed) {
      const size_t table = rows.table_of(row), start = found.rows_[row].start;
      if (!trip.is_at(table)) {
        knn::Filter filter = rows.filters ? rows.filters[table] : knn::Filter();
        if (seek == Seek::match) filter.ceiling = match_ceiling_;
        if (seek == Seek::match_or_neighbors) filter.exact_within = match_ceiling_;
        trip.start(
            {table, 0, found.count(row), &found.distances_[start], &found.slots_[start], filter});
      }
      trip.add(rows.keys + row * dim_);
    }
  }

  size_t dim_;
  double threshold_, match_ceiling_;  // A plain distance, and the same as a squared one.
  GuardedHost host_;
  HandleBits bits_;
  std::vector<KeyedTable> tables_;
  std::unique_ptr<RecentSearches> recent_;
  size_t size_ = 0;
  bool has_ids_ = false;
};

}  // namespace ecore::episodic
