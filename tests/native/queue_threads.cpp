// Collectors feed a buffer through their queues while a learner reads it, and one keeps asking for
// another's environment. For ThreadSanitizer, which follows addresses, so both ends of a queue use
// one mapping here.
#include <cstdio>
#include <thread>

#include "replay/writers/drain.hpp"
#include "replay/writers/outbox.hpp"

namespace {

using namespace ecore;
using namespace ecore::replay;

constexpr size_t kCollectors = 2, kSteps = 20000, kRingBytes = 64 << 10;

Options some_options() {
  Options options;
  options.capacity = kCollectors * kSteps;
  options.num_envs = kCollectors;
  options.autoreset = Autoreset::disabled;
  options.obs.emplace_back().bytes = sizeof(float);
  Settings& sampler = options.samplers.emplace_back();
  sampler.set_word("kind", "uniform");
  sampler.set_word("draw", "independent");
  options.policies.emplace_back().set_word("kind", "snapshots");
  return options;
}

// Some are larger than the ring.
std::string snapshot_for(size_t step) {
  return std::string(step % 1000 == 999 ? 2 * kRingBytes : step * 7919 % 500, char(step));
}

struct Owner {
  const uint64_t seed[4] = {1, 2, 3, 4};
  Buffer buffer{some_options(), seed};
  Gate gate;
  Claims claims{buffer};
};

// One collector, and the thread that stores its steps.
class Collector {
 public:
  Collector(Owner& owner, size_t max_steps) {
    if (ftruncate(fileno(file_), QueueMemory::kFrontBytes + kRingBytes) != 0) std::abort();
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pipe_) != 0) std::abort();
    memory_.emplace(fileno(file_));
    envs_.options = some_options();
    outbox_.emplace(*memory_, pipe_[0], max_steps, envs_);
    drain_.emplace(*memory_, pipe_[1], owner.buffer, owner.gate, owner.claims,
                   DrainSettings{{}, 100, false});
    thread_ = std::thread([this, &owner] {
      if (drain_->run() != Pause::ended) std::abort();
      owner.gate.enter();
      drain_->release_streams();
      owner.gate.leave();
    });
  }

  // It does not flush, as a collector that is killed would not.
  ~Collector() {
    close(pipe_[0]);
    thread_.join();
    close(pipe_[1]);
    std::fclose(file_);
  }

  void add(size_t env, size_t step) {
    const float obs = step, next_obs = step + 1;
    const std::string snapshot = snapshot_for(step);
    const auto input = [](const float& value) {
      return Input{reinterpret_cast<const uint8_t*>(&value), 0, sizeof value};
    };
    Steps steps;
    steps.open(envs_.options);
    steps.env_ids = {int64_t(env)};
    steps.inputs[kRewardInput] = steps.inputs[kColumnsInput] = input(obs);
    steps.inputs[kColumnsInput + 1] = input(next_obs);
    steps.snapshots = {snapshot};
    wait_until([&] {
      while (!outbox_->is_granted(Call::ask_to_store, steps)) {
        wait_until([&] { return outbox_->put_question(Call::ask_to_store, steps); });
        wait_until([&] { return outbox_->head() == outbox_->tail(); });
        outbox_->take_answer(Call::ask_to_store, steps);
      }
      return outbox_->put_steps(steps);
    });
  }

 private:
  template <class IsDone>
  void wait_until(IsDone is_done) {
    for (int attempt = 0; !is_done(); ++attempt) {
      attempt % 2 == 0 ? outbox_->expect_bell() : outbox_->sleep(20);
    }
  }

  std::FILE* file_ = std::tmpfile();
  int pipe_[2];
  std::optional<QueueMemory> memory_;
  RemoteEnvironments envs_;
  std::optional<Outbox> outbox_;
  std::optional<Drain> drain_;
  std::thread thread_;
};

// Checks the steps from `slot` on, and returns how many are out of order or damaged.
int check_new_steps(Buffer& buffer, size_t& slot, size_t* counts) {
  int failures = 0;
  for (; slot < buffer.size(); ++slot) {
    const size_t step = counts[buffer.table[slot].stream]++;
    std::string snapshot;
    buffer.snapshots->append_to(snapshot, slot);
    failures += buffer.table[slot].reward != step || snapshot != snapshot_for(step);
  }
  return failures;
}

}  // namespace

int main() {
  Owner owner;
  std::atomic<int> failures{0};
  std::atomic<size_t> started{0};
  std::atomic<bool> has_intruded{false};
  std::vector<std::thread> threads;
  for (size_t env = 0; env < kCollectors; ++env) {
    threads.emplace_back([&, env] {
      Collector collector(owner, env == 0 ? 16 : 1024);
      for (size_t step = 0; step < kSteps; ++step) {
        while (step + 100 == kSteps && !has_intruded) std::this_thread::yield();
        collector.add(env, step);
        started += step == 0;
      }
    });
  }
  threads.emplace_back([&] {
    Collector intruder(owner, 16);
    while (started < kCollectors) std::this_thread::yield();
    for (size_t attempt = 0; attempt < 100; ++attempt) {
      try {
        intruder.add(attempt % kCollectors, 0);
        ++failures;
      } catch (const std::invalid_argument&) {
      }
    }
    has_intruded = true;
  });
  size_t slot = 0, counts[kCollectors] = {};
  while (slot < kCollectors * kSteps) {
    while (!owner.gate.try_enter() && !owner.gate.enter_within(slot % 2)) continue;
    failures += check_new_steps(owner.buffer, slot, counts);
    owner.gate.leave();
    std::this_thread::yield();
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("writers' queues: %d failures\n", failures.load());
  return failures != 0;
}
