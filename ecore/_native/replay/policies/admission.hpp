// Moves finished episodes out of the waiting room, once the user's functions have judged them.
//
// Those functions run without the lock. So a write first only queues its rows; then it either
// admits the episodes that it finished, or takes its rows back. Tickets make both safe if another
// thread got to the same stream in between.
// Complexity: O(1) a step, beyond storing it.
#pragma once

#include <algorithm>
#include <vector>

#include "replay/reading.hpp"
#include "replay/writing.hpp"

namespace ecore::replay {

struct FinishedEpisode {
  size_t stream = 0;
  size_t begin = 0;  // In the stream's waiting list, when it was found.
  size_t length = 0;
  int64_t ticket = 0;  // That of its last row.
  int64_t order = 0;   // The greatest such ticket in its stream so far.
  bool pinned = false;
  size_t env = 0;
  bool is_newest = false;  // False for a run that was cut, and still waited when a later one ended.

  // The verdict.
  bool admitted = true;
  double score = 0;
  double bootstrap = NAN;  // If a number, it replaces that of a newest episode's last row.
};

class Admission {
 public:
  // Remembers the streams that a call is about to write to.
  void begin_write(Buffer& buffer, const Steps& steps) {
    std::vector<size_t> streams;
    for (size_t lane = 0; lane < steps.width; ++lane) {
      streams.push_back(buffer.stream_of(steps.env(lane), steps.pinned));
      // Autoreset keeps its notes in the unpinned stream.
      if (steps.pinned && steps.has(kMayHoldResets)) streams.push_back(steps.env(lane));
    }
    begin(buffer, std::move(streams));
  }

  // Remembers the streams whose episodes a call is about to end.
  void begin_ending(Buffer& buffer, const Steps& steps) {
    begin(buffer, streams_of(buffer, steps));
  }

  // Keeps count of what the call has done so far, for undo().
  void note_progress() { after_ = buffer_->counters; }

  // Lists the finished episodes of those streams in the order of their ends.
  void find_finished() {
    WaitingRoom& room = *buffer_->waiting;
    for (size_t stream : streams_) {
      const size_t end = end_of_finished(stream);
      // A signal handler can add rows in the middle of an earlier call, so a stream's tickets
      // do not always rise. The running maximum does.
      int64_t order = 0;
      for (size_t begin = 0, next = 1; begin < end; begin = next++) {
        while (next < end && !room.step(stream, next).is(kFirst)) ++next;
        const Step& last = room.step(stream, next - 1);
        order = std::max(order, int64_t{last.serial});
        finished.push_back({stream, begin, next - begin, last.serial, order, last.is(kPinned),
                            stream % buffer_->options.num_envs, next == room.size(stream)});
      }
    }
    std::stable_sort(finished.begin(), finished.end(),
                     [](const auto& a, const auto& b) { return a.order < b.order; });
  }

  // Copies out the steps of an episode that was just found.
  void copy(const FinishedEpisode& episode, const Outputs& out) const {
    std::vector<const uint8_t*> rows(episode.length), successors(episode.length);
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i] = buffer_->waiting->row(episode.stream, episode.begin + i);
      successors[i] = buffer_->columns.packed_successor(rows[i]);
    }
    copy_steps(*buffer_, rows.data(), successors.data(), rows.size(), out, 0);
  }

  // Carries out all the verdicts or none. The call's own `count` rows get their handles if they
  // are stored.
  void finish(int64_t* handles, size_t count) {
    check_and_reserve();
    WaitingRoom& room = *buffer_->waiting;
    std::vector<size_t> taken(buffer_->streams.size());
    for (const FinishedEpisode& episode : finished) {
      if (!is_at(episode, taken[episode.stream])) continue;
      take(episode, taken[episode.stream], handles, count);
      taken[episode.stream] += episode.length;
    }
    for (size_t stream : streams_) {
      if (taken[stream] > 0) room.keep(stream, taken[stream], room.size(stream));
    }
  }

  // Drops the finished episodes of those streams, unjudged.
  void discard() {
    find_finished();
    for (FinishedEpisode& episode : finished) episode.admitted = false;
    finish(nullptr, 0);
  }

  // Takes back the call's rows, as if it had never been made.
  void undo() {
    WaitingRoom& room = *buffer_->waiting;
    for (size_t i = 0; i < streams_.size(); ++i) {
      const size_t stream = streams_[i];
      size_t end = room.size(stream);
      while (end > 0 && room.step(stream, end - 1).serial >= first_ticket_) {
        buffer_->columns.release(room.row(stream, --end));
      }
      room.keep(stream, 0, end);
      Stream restored = streams_before_[i];
      restored.last = buffer_->streams[stream].last;
      restored.open &= end > 0 && !room.step(stream, end - 1).ends_episode();
      buffer_->streams[stream] = restored;
    }
    for (auto counter : {&Counters::inserts, &Counters::cuts, &Counters::joins}) {
      int64_t& value = buffer_->counters.*counter;
      value = std::max<int64_t>(0, value - (after_.*counter - before_.*counter));
    }
    buffer_->cuts_before_call->restore(*buffer_->cut_memory, call_);
  }

  std::vector<FinishedEpisode> finished;

 private:
  void begin(Buffer& buffer, std::vector<size_t> streams) {
    buffer_ = &buffer;
    streams_ = std::move(streams);
    for (size_t stream : streams_) streams_before_.push_back(buffer.streams[stream]);
    before_ = after_ = buffer.counters;
    first_ticket_ = buffer.waiting->next_ticket;
    call_ = buffer.cuts_before_call->begin(*buffer.cut_memory);
  }

  // A run that was cut waits until the next run has a second step. Until then the cut may turn out
  // to be another environment's turn in the same stream, which would make its returns wrong.
  size_t end_of_finished(size_t stream) const {
    WaitingRoom& room = *buffer_->waiting;
    if (!buffer_->streams[stream].open) return room.size(stream);
    size_t end = room.newest_episode(stream);
    if (end + 1 < room.size(stream) || end > CutMemory::kCells) return end;
    // Episodes that ended in earlier calls have left already.
    for (; end > 0 && room.step(stream, end - 1).serial >= first_ticket_; --end) {
      if (room.step(stream, end - 1).ends_episode()) return end;
    }
    return 0;
  }

  // Calls visit(row, return) for an episode's steps, from its last to its first.
  template <class Visit>
  void for_each_return(const FinishedEpisode& episode, size_t begin, Visit visit) const {
    WaitingRoom& room = *buffer_->waiting;
    const size_t last = begin + episode.length - 1;
    double value = episode.is_newest ? episode.bootstrap : NAN;
    if (std::isnan(value)) value = returns().get<float>(room.row(episode.stream, last));
    if (room.step(episode.stream, last).is(kTerminated)) value = 0;
    for (size_t i = last + 1; i-- > begin;) {
      uint8_t* row = room.row(episode.stream, i);
      value = room.step(episode.stream, i).reward +
              buffer_->discount(row, buffer_->options.gamma) * value;
      visit(row, value);
    }
  }

  const Column& returns() const { return buffer_->columns[buffer_->options.return_column]; }

  // Whether an episode still waits where it was found, which another thread may have changed.
  bool is_at(const FinishedEpisode& episode, size_t begin) const {
    WaitingRoom& room = *buffer_->waiting;
    const size_t end = begin + episode.length;
    return end <= room.size(episode.stream) &&
           room.step(episode.stream, end - 1).serial == episode.ticket;
  }

  void check_and_reserve() {
    size_t pinned = 0, unpinned = 0;
    for (const FinishedEpisode& episode : finished) {
      if (!episode.admitted) continue;
      if (buffer_->options.return_column != kNoColumn && is_at(episode, episode.begin)) {
        for_each_return(episode, episode.begin, [](uint8_t*, double value) {
          if (std::abs(value) <= FLT_MAX) return;
          refuse("a return", "within float32", value,
                 ": scale the rewards down, and drop this episode with end_episodes(discard=True)");
        });
      }
      (episode.pinned ? pinned : unpinned) += episode.length;
      for (const AnySampler& sampler : buffer_->samplers) {
        const auto* by_episode = std::get_if<EpisodeSampler>(&sampler);
        if (!by_episode || by_episode->takes_score(episode.score)) continue;
        refuse("a score", "small enough for sums of score**(1 / temperature)", episode.score);
      }
    }
    buffer_->require_room(pinned, true);
    buffer_->require_room(pinned + std::min<size_t>(unpinned, 1), true);
    buffer_->reserve(pinned + unpinned, pinned, finished.size());
  }

  void take(const FinishedEpisode& episode, size_t begin, int64_t* handles, size_t count) {
    Buffer& buffer = *buffer_;
    const Options& options = buffer.options;
    if (options.return_column != kNoColumn && episode.admitted) {
      for_each_return(episode, begin,
                      [&](uint8_t* row, double value) { returns().set<float>(row, value); });
    }
    const size_t room = episode.admitted ? options.capacity - buffer.num_pinned() : 0;
    const size_t dropped = episode.length - std::min(episode.length, room);
    // What is left of a long episode must not pass for the rest of the one before it.
    if (dropped > 0 && episode.admitted) buffer.streams[episode.stream].last = kNoSlot;
    for (size_t i = 0; i < episode.length; ++i) {
      uint8_t* row = buffer.waiting->row(episode.stream, begin + i);
      if (i < dropped) {
        buffer.columns.release(row);
        continue;
      }
      if (options.scored()) buffer.columns[options.score_column].set<double>(row, episode.score);
      const Slot slot = buffer.choose_slot();
      buffer.insert_packed(slot, row);
      const uint64_t position = buffer.columns.step(row).serial - first_ticket_;
      if (position < count) handles[position] = buffer.table.handle(slot);
    }
  }

  Buffer* buffer_ = nullptr;
  std::vector<size_t> streams_;
  std::vector<Stream> streams_before_;
  Counters before_, after_;
  int64_t first_ticket_ = 0;
  uint64_t call_ = 0;  // Its number for the memory of cuts.
};

}  // namespace ecore::replay
