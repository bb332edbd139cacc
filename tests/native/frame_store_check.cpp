// Checks FrameStore against plain copies of its observations, under random use.

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "replay/frames/frame_store.hpp"

#define CHECK(condition)                                                  \
  do {                                                                    \
    if (!(condition)) {                                                   \
      std::printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::exit(1);                                                       \
    }                                                                     \
  } while (false)

namespace {

using namespace ecore;
using namespace ecore::replay;
using Bytes = std::vector<uint8_t>;
using Ids = std::vector<FrameId>;

std::mt19937_64 generator(0);
size_t below(size_t limit) { return generator() % limit; }

template <typename Error, typename Call>
bool throws(Call call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void scribble(Bytes& frame, size_t count) {
  while (count--) frame[below(frame.size())] = static_cast<uint8_t>(generator());
}

void pan(Bytes& frame) {
  const size_t phase = below(256);
  for (size_t i = 0; i < frame.size(); ++i) frame[i] = (i + phase) % 32 + phase + below(2);
}

// A sliding stack of frames that drift, stand still, jump, and restart with either padding.
struct Scene {
  FrameLayout layout;
  bool busy;  // Whether every byte often changes, so that chains mix both codecs.
  std::vector<Bytes> frames{layout.stack, Bytes(layout.frame_bytes())};

  Bytes next() {
    Bytes frame = frames.back();
    const size_t event = below(40);
    if (busy && event % 2) pan(frame);
    scribble(frame, event == 0 ? 3 * frame.size() : below(4));
    if (event == 1) frames.assign(layout.stack, Bytes(frame.size()));
    if (event == 2) frames.assign(layout.stack, frame);
    frames.erase(frames.begin());
    frames.push_back(frame);

    Bytes joined;
    for (size_t i = 0; i < layout.outer; ++i) {
      for (const Bytes& part : frames) {
        joined.insert(joined.end(), &part[i * layout.inner], part.data() + (i + 1) * layout.inner);
      }
    }
    return joined;
  }
};

struct Held {
  Ids ids;
  Bytes bytes;
};

void check_contents(FrameStore& store, const std::vector<Held>& held) {
  std::vector<Bytes> outs(held.size() + 1, Bytes(store.layout().observation_bytes(), 0xAB));
  std::vector<FrameStore::Read> reads;
  for (size_t i = 0; i < held.size(); ++i) reads.push_back({held[i].ids.data(), outs[i].data()});
  reads.insert(reads.begin() + below(reads.size() + 1), {nullptr, outs.back().data()});
  store.gather(reads.data(), reads.size());
  for (size_t i = 0; i < held.size(); ++i) CHECK(outs[i] == held[i].bytes);
  CHECK(outs.back() == Bytes(outs.back().size()));
}

void copy_state(FrameStore& from, FrameStore& to, const std::vector<Held>& held) {
  const FramePool& pool = from.pool();
  for (size_t i = 0; i < pool.num_whole_slots(); ++i) to.pool().load_whole(pool.whole(i + 1));
  for (size_t i = 0; i < pool.num_patch_slots(); ++i) {
    to.pool().load_patch(pool.patch_base(i), pool.patch_codec(i), pool.patch_data(i),
                         pool.patch_bytes(i));
  }
  to.pool().link_loaded();
  Ids words(from.stream_words());
  for (size_t stream = 0; stream < from.num_streams(); ++stream) {
    from.save_stream(stream, words.data());
    to.load_stream(stream, words.data());
  }
  for (const Held& observation : held) to.adopt(observation.ids.data());
  to.finish_load();
}

// A twin is saved and loaded now and then, and must go on giving the same ids.
void agrees_with_copies(FrameLayout layout, bool compress, size_t steps, bool busy = false) {
  constexpr size_t kStreams = 3, kCapacity = 40;
  const auto make = [&] {
    return std::make_unique<FrameStore>(layout, compress, kStreams, kCapacity);
  };
  auto store = make(), twin = make();
  std::vector<Scene> scenes(kStreams, Scene{layout, busy});
  std::vector<Bytes> last(kStreams);
  std::vector<Held> held;
  for (size_t step = 0; step < steps; ++step) {
    const size_t stream = below(kStreams);
    Held next{Ids(layout.stack), scenes[stream].next()};
    const uint8_t* bytes = next.bytes.data();
    Ids twin_ids(layout.stack);
    CHECK(twin->continues(stream, bytes) == (next.bytes == last[stream]));
    if (!held.empty() && below(10) == 0) {
      const Held& like = held[below(held.size())];
      CHECK(store->equals(like.ids.data(), bytes) == (like.bytes == next.bytes));
      store->store_like(like.ids.data(), bytes, next.ids.data());
      twin->store_like(like.ids.data(), bytes, twin_ids.data());
    } else {
      store->store(stream, bytes, next.ids.data());
      twin->store(stream, bytes, twin_ids.data());
      last[stream] = next.bytes;
      CHECK(store->continues(stream, bytes));
    }
    CHECK(next.ids == twin_ids);
    CHECK(store->equals(next.ids.data(), bytes));
    held.push_back(next);
    if (held.size() == kCapacity) {
      const auto victim = held.begin() + below(kCapacity);
      store->release(victim->ids.data());
      twin->release(victim->ids.data());
      held.erase(victim);
    }
    if (below(50) == 0) {
      check_contents(*twin, held);
      twin = make();
      copy_state(*store, *twin, held);
      CHECK(twin->frames() == store->frames());
    }
  }
  check_contents(*store, held);
  size_t residuals = 0;
  for (size_t i = 0; i < store->pool().num_patch_slots(); ++i) {
    residuals += store->pool().patch_codec(i);
  }
  CHECK(!busy || residuals > 0);

  for (const Held& observation : held) store->release(observation.ids.data());
  const Bytes zeros(layout.observation_bytes());
  Ids ids(layout.stack);
  for (size_t stream = 0; stream < kStreams; ++stream)
    store->store(stream, zeros.data(), ids.data());
  CHECK(store->frames() == 0);
  store->clear();
  CHECK(!store->continues(0, zeros.data()));
}

// Record sizes drift up and down while random records die, which strands a size-class allocator.
void log_stays_compact_under_churn() {
  constexpr size_t kLiveBytes = 4 << 20, kMaxRecords = 1 << 18;
  RecordLog log(kMaxRecords, 2000, 16 * kLiveBytes);
  IndexAllocator indices(kMaxRecords);
  std::vector<uint32_t> live;
  const auto contents = [](uint32_t index, size_t size) { return Bytes(size, index * 7 + size); };
  size_t bytes = 0;
  for (size_t step = 0; step < 200'000; ++step) {
    const size_t size = 200 + step / 20'000 % 5 * 400 + below(200);
    log.reserve(indices.reserve(1), size);
    live.push_back(indices.take());
    log.insert(live.back(), contents(live.back(), size).data(), size);
    for (bytes += size; bytes > kLiveBytes; live.pop_back()) {
      std::swap(live[below(live.size())], live.back());
      const uint32_t index = live.back();
      CHECK(Bytes(log.data(index), log.data(index) + log.size(index)) ==
            contents(index, log.size(index)));
      bytes -= log.size(index);
      log.erase(index);
      indices.free(index);
    }
  }
  CHECK(log.nbytes() < 1.35 * kLiveBytes);
}

void a_failed_store_changes_nothing() {
  FrameStore store({1, 4, 64}, false, 1, 1);  // room for 12 frames
  Bytes observation(256), kept;
  Ids ids(4);
  for (int i = 0; i < 3; ++i) {
    scribble(observation, 1000);
    if (i == 0) std::fill_n(observation.begin(), 128, 0);
    store.store(0, observation.data(), ids.data());
  }
  kept = observation;
  scribble(observation, 1000);
  CHECK(throws<std::bad_alloc>([&] { store.store(0, observation.data(), ids.data()); }));
  CHECK(store.frames() == 10 && store.continues(0, kept.data()));
}

void impossible_patches_are_refused() {
  constexpr FrameId kPatch = FramePool::kFirstPatch;
  const auto refused = [](Ids bases, uint8_t step, size_t bytes = 10) {
    FramePool pool(100, 10, true);
    const Bytes frame(100, 1);
    Bytes patch(200);
    patch[0] = step;
    return throws<std::invalid_argument>([&] {
      pool.load_whole(frame.data());
      for (FrameId base : bases) pool.load_patch(base, 0, patch.data(), bytes);
      pool.link_loaded();
    });
  };
  CHECK(!refused({1, kPatch}, 92));
  CHECK(refused({1}, 93));                  // writes one byte past the frame
  CHECK(refused({1}, 0, 110));              // larger than a frame
  CHECK(refused({0}, 0));                   // pieces without a base
  CHECK(refused({2}, 0));                   // no such whole frame
  CHECK(refused({kPatch + 1}, 0));          // no such patch
  CHECK(refused({kPatch + 1, kPatch}, 0));  // a cycle
  Ids chain{1};
  while (chain.size() < FramePool::kMaxDepth) chain.push_back(kPatch + chain.size() - 1);
  CHECK(!refused(chain, 0));
  chain.push_back(kPatch + chain.size() - 1);
  CHECK(refused(chain, 0));
}

}  // namespace

int main() {
  const FrameLayout layouts[] = {{1, 1, 1},   {1, 4, 7},  {1, 1, 333}, {1, 4, 500}, {301, 4, 1},
                                 {100, 3, 3}, {77, 2, 4}, {200, 5, 1}, {9, 4, 21},  {1, 20, 150}};
  for (const FrameLayout& layout : layouts) {
    for (bool compress : {false, true}) agrees_with_copies(layout, compress, 1500);
  }
  agrees_with_copies({1, 2, 200'000}, true, 100);  // changes further apart than one step
  agrees_with_copies({1, 1, 333}, true, 1500, true);
  agrees_with_copies({1, 4, 500, {residuals::kWords, 16}}, true, 1500, true);
  agrees_with_copies({200, 3, 3, {residuals::kColoursLast, 32}}, true, 1500, true);
  agrees_with_copies({1, 3, 600, {residuals::kColoursFirst, 32}}, true, 1500, true);
  log_stays_compact_under_churn();
  a_failed_store_changes_nothing();
  impossible_patches_are_refused();
  std::puts("frame store: ok");
}
