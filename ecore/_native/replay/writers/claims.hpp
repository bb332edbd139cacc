// Which collector may add to each stream, so that no two cut each other's episodes.
//
// A collector holds a stream from its first question until it releases it or has gone. Another may
// take it between episodes. To be sure of that, the newcomer recalls the holder, which can then
// push nothing without asking again, and waits until all that it had pushed is stored. A question
// stores nothing, so none is waited for: collectors that swap streams would wait for each other.
// The buffer's lock guards all of this. Complexity: O(1) for each stream that is claimed.
#pragma once

#include "replay/buffer.hpp"
#include "replay/writers/queue.hpp"

namespace ecore::replay {

struct Claimant {
  explicit Claimant(Consumer& own_queue) : queue(own_queue) {}

  Consumer& queue;
  std::atomic<bool> is_stalled{false};  // Whether its oldest record has failed.

  // The claim that its oldest record, a question, is waiting to take over.
  struct Contest {
    size_t stream;
    uint64_t grant;
    uint64_t recalled_at;   // Where the holder's queue ended when it was recalled.
    uint64_t question_end;  // Where the question ends in this collector's own queue.
  };
  std::optional<Contest> contest;

  // No record before this position has anything left to store.
  uint64_t stored_until() const { return contest ? contest->question_end : queue.head(); }
};

class Claims {
 public:
  explicit Claims(const Buffer& buffer) : buffer_(buffer), claims_(buffer.streams.size()) {}

  bool is_anothers(size_t stream, const Claimant& one) const {
    return claims_[stream].holder && claims_[stream].holder != &one;
  }

  // An episode is over only once any row that resets its environment has come.
  bool is_mid_episode(size_t index) const {
    const Stream& stream = buffer_.streams[index];
    return stream.open || stream.next_row == kReset || stream.next_row == kResetIfGameRestarted;
  }

  // Frees a stream of any other holder. Returns false if the caller must wait and call again.
  // Throws if the holder is still using it.
  bool free_for(Claimant& one, size_t stream) {
    if (!is_anothers(stream, one)) return true;
    Claim& claim = claims_[stream];
    Claimant& holder = *claim.holder;
    // A collector's question may be granted after it has gone. That one is no rival.
    if (!one.contest || one.contest->stream != stream ||
        (one.contest->grant != claim.grant && holder.queue.peer_has_gone())) {
      one.contest = {stream, claim.grant, holder.queue.recall(), one.queue.front_end()};
    }
    if (one.contest->grant != claim.grant) refuse(stream);  // The holder has asked for it again.
    const bool is_stored = holder.stored_until() >= one.contest->recalled_at;
    if (!is_stored && !holder.is_stalled && !waits_for(holder, one)) return false;
    if (!is_stored || (is_mid_episode(stream) && !holder.queue.peer_has_gone())) refuse(stream);
    claim = {};
    return true;
  }

  // The stream must be free for it.
  void grant(Claimant& one, size_t stream) { claims_[stream] = {&one, ++grants_}; }

  void release_all(const Claimant& one) {
    for (Claim& claim : claims_) {
      if (claim.holder == &one) claim = {};
    }
  }

 private:
  struct Claim {
    Claimant* holder = nullptr;
    uint64_t grant = 0;  // Each grant has its own number.
  };

  // Whether a chain of contests leads from one collector to the other.
  bool waits_for(const Claimant& first, const Claimant& last) const {
    const Claimant* link = &first;
    for (size_t left = claims_.size(); left > 0 && link && link->contest; --left) {
      link = claims_[link->contest->stream].holder;
      if (link == &last) return true;
    }
    return false;
  }

  [[noreturn]] void refuse(size_t stream) const {
    throw std::invalid_argument(
        "another collector is in the middle of an episode in environment " +
        std::to_string(stream % buffer_.options.num_envs) +
        ", and the two would cut each other's episodes. Make the buffer with num_envs=, and give "
        "each collector its own env_ids. To hand an environment on, the first collector must call "
        "end_episodes(), or leave its `with` block");
  }

  const Buffer& buffer_;
  std::vector<Claim> claims_;
  uint64_t grants_ = 0;
};

}  // namespace ecore::replay
