// The owner's side: stores one collector's records in order, on a thread that has no GIL.
//
// A record leaves the queue only once all of it is stored. After a failure it is tried again from
// the row that failed. The thread takes the buffer's gate for a bounded amount of work at a time.
// It sleeps until the queue is half full or kNapMilliseconds have passed, so that a fast collector
// seldom has to wake it, and for ever once a nap has brought nothing.
#pragma once

#include <exception>

#include "base/gate.hpp"
#include "replay/insert_limit.hpp"
#include "replay/policies/admission.hpp"
#include "replay/writers/claims.hpp"
#include "replay/writers/records.hpp"

namespace ecore::replay {

// Stores rows from `done` up to `end`, and counts each in `done`, so that a call that fails can go
// on later. The steps must not be ones that wait for their episode's end.
inline void resume_write(Buffer& buffer, Steps& steps, size_t& done, size_t end,
                         std::vector<int64_t>& handles) {
  handles.resize(steps.count);
  if (done == 0) check(buffer, steps);
  for (; done < end; ++done) write(buffer, steps, done, done + 1, handles.data());
}

// Why a drain has stopped. The caller of run() sees only those from `asked` on.
enum class Pause { emptied, busy, held, asked, needs_judge, needs_forecast, failed, ended };

struct DrainSettings {
  InsertLimit limit;
  size_t rows_at_a_time = 1;
  bool has_judge = false;  // Whether finished episodes need a verdict from Python.
};

class Drain {
 public:
  Drain(const QueueMemory& memory, int pipe, Buffer& buffer, Gate& gate, Claims& claims,
        const DrainSettings& settings)
      : queue_(memory, pipe),
        notes_(Notes::in(memory)),
        buffer_(buffer),
        gate_(gate),
        claims_(claims),
        settings_(settings) {
    steps_.open(buffer.options);
  }

  size_t forecast_at = SIZE_MAX;  // The buffer's size at which to pause for a forecast.

  // Stores records as they come. The caller holds neither the lock nor the GIL.
  Pause run() noexcept {
    for (int waits = 0; !is_closed();) {
      if (is_asked()) return Pause::asked;
      if (!has_record()) {
        if (queue_.is_alone()) break;
        waits == 0 ? queue_.sleep(WakeAt::half_full, kNapMilliseconds)
                   : queue_.sleep(WakeAt::first_record, -1);
        waits = 1;
        continue;
      }
      const uint64_t before = queue_.head();
      gate_.enter();
      const Pause pause = store_some();
      gate_.leave();
      if (queue_.head() != before) waits = 0;
      queue_.wake_producer();
      if (pause >= Pause::asked) return pause;
      if (pause == Pause::held) {
        waits = std::min(waits + 1, 80);
        queue_.sleep(WakeAt::never, 1 + waits / 8);
      } else if (pause == Pause::emptied && !queue_.is_alone()) {
        queue_.sleep(WakeAt::half_full, kNapMilliseconds);
        waits = 1;
      }
    }
    return Pause::ended;
  }

  // Stores some of the records that are there now. The caller holds the lock.
  Pause store_some() noexcept {
    try {
      size_t rows_left = settings_.rows_at_a_time;
      for (const uint64_t end = queue_.tail(); queue_.has_record_before(end);) {
        if (rows_left == 0) return Pause::busy;
        if (const auto pause = make_call(rows_left)) return *pause;
        pop();
        if (buffer_.size() >= forecast_at) return Pause::needs_forecast;
      }
      return Pause::emptied;
    } catch (...) {
      failure_ = std::current_exception();
      return Pause::failed;
    }
  }

  void throw_failure() { std::rethrow_exception(std::exchange(failure_, nullptr)); }

  // After needs_judge, the caller finishes or undoes the call, and pops the record if it finished.
  void hand_over(Admission& to) {
    to = std::move(admission_);
    to.finished.clear();
  }
  void give_bootstraps(Admission& to) const {
    if (bootstraps_.empty()) return;
    for (FinishedEpisode& episode : to.finished) episode.bootstrap = bootstraps_[episode.env];
  }
  void pop() {
    queue_.pop();
    rows_done_ = 0;
  }

  // Gives up the oldest record, and returns how many steps are lost. Steps that wait for the end
  // of its episodes go too, as their returns would be wrong. The caller holds the lock.
  size_t discard() {
    if (!has_record()) return 0;
    const Call call = read_front();
    const size_t waiting = buffer_.num_waiting();
    if (call == Call::store) skip(buffer_, steps_);
    if (call == Call::end || call == Call::end_and_discard) end_episodes(buffer_, steps_);
    if (buffer_.waiting && !is_question(call) && call != Call::release) {
      admission_ = {};
      call == Call::store ? admission_.begin_write(buffer_, steps_)
                          : admission_.begin_ending(buffer_, steps_);
      admission_.discard();
    }
    if (is_question(call)) close_question("the owner could not check this call");
    const size_t rows = call == Call::store ? steps_.count - rows_done_ : 0;
    pop();
    return rows + waiting - buffer_.num_waiting();
  }

  // The caller holds the lock, and must call this before the drain is destroyed.
  void release_streams() { claims_.release_all(claimant_); }

  void set_news(uint32_t news) {
    claimant_.is_stalled = (news & (kPassingFailure | kLastingFailure)) != 0;
    uint32_t old = notes_.news;
    while (!notes_.news.compare_exchange_weak(old, news | (old & kClosed))) continue;
    queue_.wake_producer();
  }

  // Any thread may call it, and should then shut the pipe to wake both sides.
  void close() { notes_.news |= kClosed; }
  bool is_closed() const { return (notes_.news & kClosed) != 0; }

  bool is_asked() const { return notes_.request != notes_.answered; }
  uint64_t request() const { return notes_.request; }
  void answer(uint64_t request, const char* reply, size_t bytes) {
    std::memcpy(notes_.reply, reply, notes_.reply_bytes = std::min(bytes, Notes::kReplyBytes));
    notes_.answered = request;
    queue_.wake_producer();
  }

  void wake_producer() { queue_.wake_producer(); }

  // Sleeps until the time is up, or the collector asks or goes.
  void rest(int milliseconds) { queue_.sleep(WakeAt::never, milliseconds); }
  bool is_alone() const { return queue_.is_alone(); }
  uint64_t head() const { return queue_.head(); }

 private:
  static constexpr int kNapMilliseconds = 2;

  static bool is_question(Call call) {
    return call == Call::ask_to_store || call == Call::ask_to_end;
  }

  bool has_record() const { return queue_.has_record_before(queue_.tail()); }

  Call read_front() {
    const uint8_t* record = queue_.front();
    read_record(record, steps_);
    const Call call = call_of(record);
    bootstraps_.clear();
    if (call == Call::end || call == Call::end_and_discard) keep_own_environments();
    return call;
  }

  // These return nothing if the record is done with.
  std::optional<Pause> make_call(size_t& rows_left) {
    const Call call = read_front();
    if (call == Call::store) return store_steps(rows_left);
    --rows_left;
    if (is_question(call)) return answer_question(call);
    if (call != Call::release) return end_own_episodes(call == Call::end_and_discard);
    release_streams();
    return {};
  }

  std::optional<Pause> store_steps(size_t& rows_left) {
    if (rows_done_ == 0 && settings_.limit.holds(buffer_, steps_)) return note_hold();
    buffer_.checks.check(steps_);
    // It stops only between time steps, so that readers find all environments at the same one.
    const size_t width = std::max<size_t>(steps_.width, 1), most = rows_done_ + rows_left;
    const size_t end =
        buffer_.waiting || most >= steps_.count ? steps_.count : (most + width - 1) / width * width;
    rows_left -= std::min(rows_left, std::max<size_t>(end - rows_done_, 1));
    if (!buffer_.waiting) {
      resume_write(buffer_, steps_, rows_done_, end, handles_);
      return end < steps_.count ? std::optional(Pause::busy) : std::nullopt;
    }
    admission_ = {};
    admission_.begin_write(buffer_, steps_);
    size_t done = 0;
    return admit_after(false, [&] { resume_write(buffer_, steps_, done, end, handles_); });
  }

  std::optional<Pause> end_own_episodes(bool discard) {
    if (!buffer_.waiting) return end_episodes(buffer_, steps_), std::nullopt;
    admission_ = {};
    admission_.begin_ending(buffer_, steps_);
    return admit_after(discard, [&] { end_episodes(buffer_, steps_); });
  }

  // Makes a change to waiting steps, and deals with the episodes that it finishes, or undoes it.
  template <class Change>
  std::optional<Pause> admit_after(bool discard, Change change) {
    try {
      change();
      admission_.note_progress();
      if (discard) return admission_.discard(), std::nullopt;
      admission_.find_finished();
      if (admission_.finished.empty()) return {};
      if (settings_.has_judge) return Pause::needs_judge;
      give_bootstraps(admission_);
      admission_.finish(nullptr, 0);
      return {};
    } catch (...) {
      admission_.note_progress();
      admission_.undo();
      throw;
    }
  }

  // Narrows an ending to the environments that no other collector holds.
  void keep_own_environments() {
    const size_t num_envs = buffer_.options.num_envs;
    if (steps_[kRewardInput]) bootstraps_.resize(num_envs);
    std::vector<int64_t> own;
    for (size_t lane = 0; lane < steps_.width; ++lane) {
      const size_t env = steps_.env(lane);
      if (steps_[kRewardInput]) bootstraps_[env] = steps_[kRewardInput].get<float>(lane);
      const bool is_anothers = claims_.is_anothers(env, claimant_) ||
                               (buffer_.pinned && claims_.is_anothers(num_envs + env, claimant_));
      if (!is_anothers) own.push_back(env);
    }
    steps_.env_ids = std::move(own);
    steps_.count = steps_.width = steps_.env_ids.size();
  }

  std::optional<Pause> answer_question(Call call) {
    std::vector<size_t> streams;
    if (call == Call::ask_to_end) streams = streams_of(buffer_, steps_);
    for (size_t lane = 0; call == Call::ask_to_store && lane < steps_.width; ++lane) {
      streams.push_back(buffer_.stream_of(steps_.env(lane), steps_.pinned));
    }
    try {
      for (size_t stream : streams) {
        if (claims_.free_for(claimant_, stream)) continue;
        return settings_.limit.is_reached(buffer_) ? note_hold() : Pause::held;
      }
      if (call == Call::ask_to_store) check_against_streams(buffer_, steps_);
      for (size_t stream : streams) claims_.grant(claimant_, stream);
      close_question("");
    } catch (const std::invalid_argument& refusal) {
      close_question(refusal.what());
    }
    return {};
  }

  // An empty refusal is a grant.
  void close_question(const char* refusal) {
    std::snprintf(notes_.refusal, sizeof notes_.refusal, "%s", refusal);
    claimant_.contest.reset();
  }

  Pause note_hold() {
    notes_.inserts = buffer_.counts().inserts;
    notes_.samples = buffer_.counts().samples;
    ++notes_.holds;
    return Pause::held;
  }

  Consumer queue_;
  Claimant claimant_{queue_};
  Notes& notes_;
  Buffer& buffer_;
  Gate& gate_;
  Claims& claims_;
  const DrainSettings settings_;

  // The oldest record, and how far it has come.
  Steps steps_;
  size_t rows_done_ = 0;
  Admission admission_;
  std::vector<float> bootstraps_;  // For each environment, if the record is an ending with some.
  std::vector<int64_t> handles_;
  std::exception_ptr failure_;
};

}  // namespace ecore::replay
