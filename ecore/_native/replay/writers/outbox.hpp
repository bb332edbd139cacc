// The collector's side: checks each call, and pushes it once the owner has granted its streams.
//
// A collector asks before its first step in a stream, and waits for the answer. That also lets the
// owner judge the one row whose predecessor the collector never saw. A recall means that another
// collector wants one of the streams, so this one must ask again for them all.
// One thread at a time may call it, but others may while one sleeps.
#pragma once

#include "replay/remote_environments.hpp"
#include "replay/writers/queue.hpp"
#include "replay/writers/records.hpp"

namespace ecore::replay {

class Outbox : public Producer {
 public:
  Outbox(const QueueMemory& memory, int pipe, size_t max_steps, RemoteEnvironments& envs)
      : Producer(memory, pipe, max_steps),
        notes_(Notes::in(memory)),
        envs_(envs),
        granted_(envs.options.num_envs) {}

  // Throws for a false step. Returns false, and has changed nothing, if the call must first hear
  // the news, ask for its streams, or wait for room.
  bool put_steps(Steps& steps) {
    if (has_news() || !is_granted(Call::ask_to_store, steps)) return false;
    const size_t bytes = record_bytes(steps, steps.count);
    if (!has_room(bytes, steps.count)) return false;
    envs_.check(steps);
    if (!put(Call::store, steps, steps.count, bytes, steps.count)) return false;
    envs_.note_rows(steps);
    return true;
  }

  // Without `needs_grant`, the owner leaves out the environments that others hold by then.
  bool put_ending(const Steps& steps, bool discard, bool needs_grant) {
    if (has_news() || (needs_grant && !is_granted(Call::ask_to_end, steps))) return false;
    if (!put(discard ? Call::end_and_discard : Call::end, steps, steps.count)) return false;
    envs_.note_ending(steps);
    return true;
  }

  // Two time steps are enough for the owner to word a refusal as it would for the whole call.
  bool put_question(Call question, Steps& steps) {
    steps.traits &= ~kVetted;
    if (has_news() || !put(question, steps, std::min(steps.count, 2 * steps.width))) return false;
    recalls_at_question_ = recalls_;
    return true;
  }

  // Call it once the question has left the queue. Throws the owner's refusal.
  void take_answer(Call question, const Steps& steps) {
    if (notes_.refusal[0]) throw std::invalid_argument(notes_.refusal);
    if (recalls_ != recalls_at_question_) return;
    const uint8_t rights = rights_for(question, steps);
    for (size_t lane = 0; lane < steps.width; ++lane) granted_[steps.env(lane)] |= rights;
  }

  // A recall fails only the first attempt.
  bool put_release() {
    if (!put(Call::release, Steps{}, 0) && !put(Call::release, Steps{}, 0)) return false;
    forget_grants();
    return true;
  }

  bool is_granted(Call question, const Steps& steps) const {
    const uint8_t rights = rights_for(question, steps);
    for (size_t lane = 0; lane < steps.width; ++lane) {
      if ((granted_[steps.env(lane)] & rights) != rights) return false;
    }
    return true;
  }

  uint32_t news() const { return notes_.news.load() | (is_alone() ? +kClosed : 0); }
  uint64_t holds() const { return notes_.holds; }
  int64_t inserts() const { return notes_.inserts; }
  int64_t samples() const { return notes_.samples; }

  void request(Request kind) {
    notes_.request = (notes_.request | 1) + 1 + kind;
    wake_consumer();
  }
  bool is_answered() const { return notes_.answered == notes_.request; }
  std::string_view reply() const { return {notes_.reply, notes_.reply_bytes}; }

 private:
  enum Right : uint8_t { kUnpinnedStream = 1, kPinnedStream = 2, kFirstRowJudged = 4 };

  static uint8_t rights_for(Call question, const Steps& steps) {
    if (question == Call::ask_to_end) return kUnpinnedStream | kPinnedStream;
    return (steps.pinned ? kPinnedStream : kUnpinnedStream) |
           (steps.has(kMayHoldResets) ? kFirstRowJudged : 0);
  }

  bool has_news() const { return (news() & ~kPassingFailure) != 0; }

  bool put(Call call, const Steps& steps, size_t count) {
    return put(call, steps, count, record_bytes(steps, count), 0);
  }

  bool put(Call call, const Steps& steps, size_t count, size_t bytes, size_t new_steps) {
    const auto fill = [&](auto append) { write_record(call, steps, count, append); };
    if (push(bytes, new_steps, fill)) return true;
    if (answer_recall()) forget_grants();
    return false;
  }

  void forget_grants() {
    std::fill(granted_.begin(), granted_.end(), 0);
    ++recalls_;
  }

  Notes& notes_;
  RemoteEnvironments& envs_;
  std::vector<uint8_t> granted_;  // The Right bits of each environment.
  uint64_t recalls_ = 0, recalls_at_question_ = 0;
};

}  // namespace ecore::replay
