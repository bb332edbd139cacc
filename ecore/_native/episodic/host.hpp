// The episodic engine's calls to the program around it: for Python backends, and for signals.
//
// Invariant: a call throws if the tables changed while it ran, since the slots that the engine has
// in hand would then be wrong.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "base/call_python.hpp"
#include "knn/routing/routes.hpp"
#include "knn/search.hpp"

namespace ecore::episodic {

// Each function returns -1 once it has recorded an error of its own, and the engine then unwinds
// with an exception.
struct Host {
  void* context;
  // Returns 1 if it answered. With `routes`, it may return 0 to leave the searches to the trees.
  int (*search)(void* context, const knn::TableSearch* searches, size_t count,
                const float* queries);
  int (*check_signals)();
  knn::routing::Routes* routes = nullptr;  // Set if each trip may take a device or the trees.
};

class GuardedHost {
 public:
  explicit GuardedHost(Host host) : host_(host) {}

  knn::routing::Routes* routes() const { return host_.routes; }

  // The engine calls this for each change to its tables' entries.
  void note_change() { ++changes_; }

  // Returns whether the host answered.
  bool search(const knn::TableSearch* searches, size_t count, const float* queries) {
    return guarded([&] { return host_.search(host_.context, searches, count, queries); });
  }

  // Lets the host handle signals. That may wait for another thread, so it is rationed.
  void poll() {
    if (Clock::now() - last_poll_ < std::chrono::milliseconds(40)) return;
    guarded([&] { return host_.check_signals(); });
    last_poll_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  template <class Call>
  int guarded(Call call) {
    const uint64_t changes = changes_;
    const int status = call_python(call);
    if (status < 0) throw std::runtime_error("the host reported an error");
    if (changes != changes_) {
      throw std::runtime_error("a signal handler or backend changed the memory during this call");
    }
    return status;
  }

  Host host_;
  uint64_t changes_ = 0;
  Clock::time_point last_poll_;
};

}  // namespace ecore::episodic
