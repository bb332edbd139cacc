// A queue of records of any length, from one process to another.
//
// Layout: a ring of entries, each a header and then its record. `tail` and `head` count the bytes
// ever pushed and popped. An entry never wraps: a marker sends the reader to the ring's start. A
// record of more than half the ring is in the annex, and is pushed only onto an empty queue.
// Invariant: one atomic instruction publishes a record, after its last byte. So a producer that is
// killed at any moment leaves only whole records, and holds no lock.
// Complexity: O(record bytes). A push makes a system call only if the consumer asked to be woken.
#pragma once

#include <atomic>

#include "replay/writers/queue_memory.hpp"

namespace ecore::replay {

// When a sleeping consumer wants to be woken.
enum class WakeAt : uint32_t { never, half_full, first_record };

class QueueEnd {
 public:
  QueueEnd(const QueueMemory& memory, int pipe)
      : memory_(memory), bell_(pipe), shared_(*reinterpret_cast<Positions*>(memory.positions())) {}

  // Any thread may ask these.
  uint64_t head() const { return shared_.head.load(std::memory_order_acquire); }
  uint64_t tail() const { return shared_.tail.load() & ~kRecalled; }
  bool peer_has_gone() const { return bell_.has_gone(); }

 protected:
  // Each side writes to its own cache lines.
  struct Positions {
    alignas(128) std::atomic<uint64_t> tail;
    alignas(128) std::atomic<uint64_t> head, steps_popped;
    alignas(128) std::atomic<WakeAt> wake_consumer;
    alignas(128) std::atomic<uint32_t> producer_waits;
  };
  static_assert(std::atomic<uint64_t>::is_always_lock_free);
  static_assert(sizeof(Positions) <= QueueMemory::kNotesOffset);

  enum Place : uint32_t { kHere, kAtRingStart, kInAnnex };
  struct Header {
    uint64_t bytes;
    uint32_t steps;
    Place place;
  };

  // The consumer's side sets this bit of `tail`, and no push succeeds until the producer clears it.
  static constexpr uint64_t kRecalled = 1;

  // Entries fill whole cache lines, so that the two sides never work on the same one.
  static size_t entry_bytes(const Header& header) {
    const size_t bytes = sizeof header + (header.place == kHere ? header.bytes : 0);
    return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  }

  const QueueMemory& memory_;
  const Bell bell_;
  Positions& shared_;
  size_t offset_ = 0;  // This side's place in the ring.
};

class Producer : public QueueEnd {
 public:
  Producer(const QueueMemory& memory, int pipe, size_t max_steps)
      : QueueEnd(memory, pipe), max_steps_(max_steps) {}

  // An empty queue has room for any record.
  bool has_room(size_t bytes, size_t steps) {
    const Header header = header_for(bytes, steps);
    return seems_to_fit(header) || (look_at_consumer(), seems_to_fit(header));
  }

  // Calls fill(append), which must append(data, bytes) exactly `bytes` in all. Returns false, and
  // pushes nothing, if there is no room or the producer is recalled.
  template <class Fill>
  bool push(size_t bytes, size_t steps, Fill fill) {
    if (!has_room(bytes, steps)) return false;
    const Header header = header_for(bytes, steps);
    const size_t skipped = skipped_for(header), start = skipped ? 0 : offset_;
    if (skipped) put_header(offset_, {0, 0, kAtRingStart});
    put_header(start, header);
    size_t done = 0;
    uint8_t* record = memory_.ring() + start + sizeof header;
    fill([&](const void* data, size_t size) {
      if (header.place == kInAnnex) {
        memory_.write_annex(done, static_cast<const uint8_t*>(data), size);
      } else if (size > 0) {
        std::memcpy(record + done, data, size);
      }
      done += size;
    });
    uint64_t expected = tail_;
    const uint64_t end = tail_ + skipped + entry_bytes(header);
    if (!shared_.tail.compare_exchange_strong(expected, end)) return false;
    tail_ = end;
    steps_pushed_ += header.steps;
    offset_ = start + entry_bytes(header);
    if (offset_ == memory_.ring_bytes()) offset_ = 0;
    const WakeAt wake_at = shared_.wake_consumer.load();
    if (wake_at == WakeAt::first_record || (wake_at == WakeAt::half_full && is_half_full())) {
      wake_consumer();
    }
    return true;
  }

  // Returns whether it was recalled, and lets it push again.
  bool answer_recall() { return shared_.tail.load() != tail_ && (shared_.tail = tail_, true); }

  // A wait is expect_bell(), a look at whatever is awaited, and then sleep().
  void expect_bell() { shared_.producer_waits.exchange(1); }
  void sleep(int milliseconds) {
    if (shared_.wake_consumer.load() != WakeAt::never && head() != tail()) wake_consumer();
    if (!bell_.wait(milliseconds)) is_alone_ = true;
  }

  void wake_consumer() {
    shared_.wake_consumer = WakeAt::never;
    if (!bell_.ring()) is_alone_ = true;
  }

  // Whether a ring or a sleep has found that the consumer has gone.
  bool is_alone() const { return is_alone_; }

 private:
  Header header_for(size_t bytes, size_t steps) const {
    const bool is_large = sizeof(Header) + bytes > memory_.ring_bytes() / 2;
    return {bytes, uint32_t(std::min<size_t>(steps, UINT32_MAX)), is_large ? kInAnnex : kHere};
  }

  void put_header(size_t offset, const Header& header) {
    std::memcpy(memory_.ring() + offset, &header, sizeof header);
  }

  size_t skipped_for(const Header& header) const {
    const size_t left = memory_.ring_bytes() - offset_;
    return entry_bytes(header) > left ? left : 0;
  }

  void look_at_consumer() {
    head_ = head();
    steps_popped_ = shared_.steps_popped.load(std::memory_order_relaxed);
  }

  // These two go by the last look at the consumer, whose cache line is slow to read.
  bool seems_to_fit(const Header& header) const {
    if (head_ == tail_) return true;
    return header.place == kHere && steps_pushed_ - steps_popped_ + header.steps <= max_steps_ &&
           tail_ - head_ + skipped_for(header) + entry_bytes(header) <= memory_.ring_bytes();
  }
  bool seems_half_full() const {
    return 2 * (steps_pushed_ - steps_popped_) >= max_steps_ ||
           2 * (tail_ - head_) >= memory_.ring_bytes();
  }

  bool is_half_full() { return seems_half_full() && (look_at_consumer(), seems_half_full()); }

  const size_t max_steps_;
  uint64_t tail_ = 0, steps_pushed_ = 0, head_ = 0, steps_popped_ = 0;
  std::atomic<bool> is_alone_{false};
};

class Consumer : public QueueEnd {
 public:
  using QueueEnd::QueueEnd;

  bool has_record_before(uint64_t position) const { return head_ < position; }

  // The oldest record, which stays in place until pop(). There must be one.
  const uint8_t* front() {
    const Header header = front_header();
    if (header.place == kHere) return memory_.ring() + offset_ + sizeof header;
    if (!annex_) memory_.map_annex(annex_, header.bytes);
    return annex_->data();
  }

  // The position after the oldest record.
  uint64_t front_end() {
    const Header header = front_header();
    return head_ + entry_bytes(header);
  }

  void pop() {
    const Header header = front_header();
    if (header.place == kInAnnex) {
      annex_.reset();
      memory_.drop_annex();
    }
    head_ += entry_bytes(header);
    offset_ += entry_bytes(header);
    if (offset_ == memory_.ring_bytes()) offset_ = 0;
    shared_.steps_popped.store(steps_popped_ += header.steps, std::memory_order_relaxed);
    shared_.head.store(head_, std::memory_order_release);
  }

  // Makes the next push fail, and returns the position after the last one that did not. Any thread
  // may call it.
  uint64_t recall() { return shared_.tail.fetch_or(kRecalled) & ~kRecalled; }

  void wake_producer() {
    if (shared_.producer_waits.exchange(0)) bell_.ring();
  }

  // It may end early. Once the producer has gone, it only lets the time pass.
  void sleep(WakeAt wake_at, int milliseconds) {
    if (is_alone_) return void(poll(nullptr, 0, milliseconds));
    shared_.wake_consumer = wake_at;
    const bool is_awaited = wake_at == WakeAt::first_record ||
                            (wake_at == WakeAt::half_full && shared_.producer_waits.load());
    if (!is_awaited || !has_record_before(tail())) is_alone_ = !bell_.wait(milliseconds);
    shared_.wake_consumer = WakeAt::never;
  }

  // Whether a sleep has found that the producer has gone, so that no more records will come.
  bool is_alone() const { return is_alone_; }

 private:
  Header front_header() {
    Header header;
    std::memcpy(&header, memory_.ring() + offset_, sizeof header);
    if (header.place != kAtRingStart) return header;
    head_ += memory_.ring_bytes() - offset_;
    offset_ = 0;
    return front_header();
  }

  std::optional<Mapping> annex_;
  uint64_t head_ = 0, steps_popped_ = 0;
  bool is_alone_ = false;
};

}  // namespace ecore::replay
