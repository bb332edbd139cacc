// The two properties of the residual codec that the kernels' check and the fuzzer both test.
// Every buffer has its exact size, so that a sanitizer sees any access beyond it.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "replay/frames/residuals/decoder.hpp"
#include "replay/frames/residuals/encoder.hpp"

namespace residuals_check {

using namespace ecore;
using namespace ecore::replay::residuals;
using Bytes = std::vector<uint8_t>;

inline void require(bool condition, const char* problem) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", problem);
  std::abort();
}

// Decodes a valid record with the portable kernel and the CPU's best, which must agree. They start
// from different bytes, so agreeing also shows that all is written, and nothing read before that.
inline Bytes decode_both_ways(const Bytes& record, const Bytes& base) {
  Bytes portable(base.size(), 0x11), best(base.size(), 0xEE);
  replay::Lookahead ahead;
  ahead.add(record.data(), record.size());
  ahead.add(base.data(), base.size());
  runtime().simd = Simd::scalar;
  decode(record.data(), base.data(), base.size(), portable.data(), ahead);
  runtime().simd = best_simd();
  decode(record.data(), base.data(), base.size(), best.data(), ahead);
  require(portable == best, "the kernels disagree");
  return best;
}

// Returns the frame's record, which is empty if the encoder declined.
inline Bytes round_trip(Picture picture, const Bytes& base, const Bytes& frame, size_t budget) {
  Encoder encoder(picture, frame.size(), budget);
  const size_t size = encoder.encode(base.data(), frame.data(), budget);
  if (size == 0) return {};
  const Bytes record(encoder.record(), encoder.record() + size);
  for (const Simd level : {Simd::scalar, Simd::avx2}) {
    if (!cpu_supports(level)) continue;
    runtime().simd = level;
    require(encoder.encode(base.data(), frame.data(), budget) == size &&
                std::equal(record.begin(), record.end(), encoder.record()),
            "the encoders disagree");
  }
  require(size <= budget, "a record is over its budget");
  require(is_valid(record.data(), size, frame.size()), "the encoder's own record is refused");
  require(decode_both_ways(record, base) == frame, "a frame does not come back");
  return record;
}

}  // namespace residuals_check
