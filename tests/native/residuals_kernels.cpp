// Checks the residual codec on seeded pictures, and prints a digest of all that it wrote, which is
// the same on every CPU. Given a folder, it also leaves the fuzzer's first inputs there.

#include <fstream>
#include <random>
#include <string>

#include "residuals_check.hpp"

using namespace residuals_check;

namespace {

std::mt19937_64 generator(0);
size_t below(size_t limit) { return generator() % limit; }

// A stretch of an endless picture, whose bands are flat, ramps, tiles, or noise of some depth.
Bytes paint(Picture picture, size_t count, size_t start, size_t seed, size_t light) {
  const size_t planes = planes_of(picture.pixels);
  Bytes frame(count * planes);
  for (size_t i = 0; i < frame.size(); ++i) {
    const bool first = picture.pixels == kColoursFirst;
    const size_t pixel = start + (first ? i % count : i / planes);
    const size_t plane = first ? i / count : i % planes;
    const size_t x = pixel % picture.row, y = pixel / picture.row, band = (pixel / 150 + seed) % 12;
    const size_t place = band == 9 ? x + y % 5 * 1000 : pixel;
    const uint64_t noise = (place * place * 3 + plane + seed) * 0x9E3779B97F4A7C15 >> 56;
    frame[i] = band < 9 ? light + 40 * plane + (noise >> band) : band == 9 ? noise : x * y / 4;
  }
  return frame;
}

void save(const std::string& path, Bytes input, const Bytes& rest) {
  input.insert(input.end(), rest.begin(), rest.end());
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<char*>(input.data()), input.size());
}

}  // namespace

int main(int argc, char** argv) {
  uint64_t digest = 0;
  size_t records = 0, accepted = 0, refused = 0;
  for (size_t round = 0; round < 600; ++round) {
    const Picture picture{static_cast<Pixels>(round % 4), 1 + below(90), 1 + below(2)};
    const size_t count = 32 + below(round % 3 ? 300 : 3000), seed = below(12);
    const size_t rows = below(3), moved = rows * picture.row + below(4);
    const Bytes base = paint(picture, count, 0, seed, 0);
    const Bytes frame = paint(picture, count, moved, seed, below(3));
    const Bytes record = round_trip(picture, base, frame, 2 * frame.size() + 100);
    if (record.empty()) continue;
    ++records;
    for (uint8_t byte : record) digest = digest * 1000003 + byte;
    require(round_trip(picture, base, frame, record.size() - 1).empty(), "a budget is ignored");

    // Damaged records reach combinations that the encoder never writes.
    for (size_t attempt = 0; attempt < 20; ++attempt) {
      Bytes damaged = record;
      const size_t at = below(sizeof(Header) + read<Header>(record.data()).codes_bytes);
      damaged[at] ^= 1 << below(8);
      const bool valid = is_valid(damaged.data(), damaged.size(), frame.size());
      ++(valid ? accepted : refused);
      if (valid) digest = digest * 1000003 + decode_both_ways(damaged, base).back();
    }

    if (argc > 1 && count < 332) {
      const std::string name = std::string(argv[1]) + "/" + std::to_string(round);
      save(name + "-record", {0, uint8_t(frame.size()), uint8_t(frame.size() >> 8)}, record);
      Bytes both = base;
      both.insert(both.end(), frame.begin(), frame.end());
      save(name + "-frames", {uint8_t(1 + 2 * picture.pixels), uint8_t(picture.row - 1), 255},
           both);
    }
  }
  require(records > 400 && accepted > 1000 && refused > 1000, "too few cases were reached");
  std::printf("residuals: ok, digest %016llx\n", static_cast<unsigned long long>(digest));
}
