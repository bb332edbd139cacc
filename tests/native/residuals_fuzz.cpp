// libFuzzer's entry to the residual codec: see fuzz.sh. An input's first bit says what it is.
//
//   0, a frame's size in 2 bytes, a record     If loading would accept the record, it is decoded.
//   1 + 2 * pixels, row, budget, base, frame   The frame is encoded, and must come back.

#include "residuals_check.hpp"

using namespace residuals_check;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  constexpr size_t kPrefix = 3;
  if (size < kPrefix) return 0;
  const uint8_t* rest = input + kPrefix;
  if (input[0] % 2 == 0) {
    const Bytes record(rest, input + size);
    const size_t frame_bytes = read<uint16_t>(input + 1) % 4096;  // Large frames only cost time.
    if (!is_valid(record.data(), record.size(), frame_bytes)) return 0;
    Bytes base(frame_bytes);
    for (size_t i = 0; i < frame_bytes; ++i) base[i] = i * i / 7;
    decode_both_ways(record, base);
  } else {
    const Picture picture{static_cast<Pixels>(input[0] / 2 % 4), 1u + input[1], 1u + input[0] / 8};
    const size_t planes = planes_of(picture.pixels), bytes = (size - kPrefix) / 2 / planes * planes;
    round_trip(picture, {rest, rest + bytes}, {rest + bytes, rest + 2 * bytes},
               bytes * input[2] / 128);
  }
  return 0;
}
