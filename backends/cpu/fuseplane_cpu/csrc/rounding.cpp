// Rounding a weight to the levels of a uint scheme, with one bfloat16 scale for a row and an int8 multiplier for each
// subgroup. The core's loading/rounding.py defines it. Each lane takes a subgroup, so no sum crosses lanes.
#include "formats.h"
#include "team.h"

namespace {

constexpr int kSubgroup = 32;

struct RoundArguments {
  Matrix source;
  int64_t format, num_rows, width;
  const float* inverse_column_scales;
  const float* levels;  // ascending
  int64_t bits, has_table;
  const float* peak_levels;  // the candidates: where a subgroup's largest weight might land
  int64_t num_candidates;
  Matrix low_bits, high_bits, sub_scales;
  float* scales;
};

struct Subgroups {
  Vec values[kSubgroup];
  Vec scale;
};

struct EvenLevels {
  Vec first, last;

  explicit EvenLevels(const RoundArguments& a) : first(splat(a.levels[0])), last(splat(a.levels[(1 << a.bits) - 1])) {}
  INLINE Vec level(Vec v) const { return (vmin(vmax(v, first), last) + 0x1.8p23f) - 0x1.8p23f; }
  INLINE Ints code(Vec v) const { return nearest(level(v) - first); }
};

struct TableLevels {
  Vec middles[15];
  Ints first, steps[15];

  explicit TableLevels(const RoundArguments& a) : first(Ints{} + int(a.levels[0])) {
    for (int i = 0; i < 15; i++) {
      middles[i] = splat((a.levels[i] + a.levels[i + 1]) / 2);
      steps[i] = Ints{} + int(a.levels[i + 1] - a.levels[i]);
    }
  }
  INLINE Vec level(Vec v) const {
    Ints sum = first;
    UNROLL for (int i = 0; i < 15; i++) sum += (v > middles[i]) & steps[i];
    return to_floats(sum);
  }
  INLINE Ints code(Vec v) const {
    Ints count = {};
    UNROLL for (int i = 0; i < 15; i++) count -= v > middles[i];
    return count;
  }
};

// The scale that leaves the least squared error. It is infinite for a subgroup with a weight that is not finite.
template <class Levels>
INLINE Vec best_scale(const RoundArguments& a, const Levels& levels, const Vec* values) {
  Vec low = {}, high = {}, faults = {}, best_gain = {}, best = {};
  for (int i = 0; i < kSubgroup; i++) low = vmin(values[i], low), high = vmax(values[i], high), faults += values[i] * 0.f;
  const Vec peak = high > -low ? high : low;
  for (long candidate = 0; candidate < a.num_candidates; candidate++) {
    const Vec inverse = a.peak_levels[candidate] / peak;
    Vec products = {}, squares = {};
    for (int i = 0; i < kSubgroup; i++) {
      const Vec level = levels.level(values[i] * inverse);
      products = multiply_add(level, values[i], products), squares = multiply_add(level, level, squares);
    }
    const Vec scale = products / squares, gain = scale * products;
    best = gain > best_gain ? scale : best, best_gain = vmax(gain, best_gain);
  }
  return faults == 0 ? best : splat(INFINITY);
}

// Writes kBits of each code, from bit `shift` on, for the first `count` subgroups.
template <int kBits>
INLINE void write_bits(const Bits* codes, int shift, long count, char* to) {
  constexpr int kEach = 32 / kBits;
  for (int word = 0; word < kBits; word++) {
    Bits packed = {};
    UNROLL for (int i = 0; i < kEach; i++) packed |= (codes[word * kEach + i] >> shift & ((1 << kBits) - 1)) << i * kBits;
    for (int lane = 0; lane < count; lane++) store<uint32_t>(to + 4 * (lane * kBits + word), packed[lane]);
  }
}

template <class F, class Levels>
void round_row(const RoundArguments& a, const Levels& levels, long row, Subgroups* blocks) {
  const long num_subgroups = a.width / kSubgroup;
  Vec largest = {};
  for (long first = 0; first < num_subgroups; first += kLanes) {
    Subgroups& block = blocks[first / kLanes];
    float values[kLanes * kSubgroup];
    for (long i = 0, k = first * kSubgroup; i < kLanes * kSubgroup; i += kLanes, k += kLanes)
      store(values + i, k < a.width ? F::read(a.source.row<F>(row) + k) * load<Vec>(a.inverse_column_scales + k) : Vec{});
    for (int i = 0; i < kSubgroup; i++) {
      Vec across;
      UNROLL for (int lane = 0; lane < kLanes; lane++) across[lane] = values[lane * kSubgroup + i];
      block.values[i] = across;
    }
    block.scale = best_scale(a, levels, block.values);
    largest = vmax(magnitude(block.scale), largest);
  }
  const Vec unit = round_to_bfloat16(splat(std::max(lane_max(largest) / 127, 1e-30f)));
  a.scales[row] = unit[0] < INFINITY ? unit[0] : NAN;
  for (long first = 0; first < num_subgroups; first += kLanes) {
    const Subgroups& block = blocks[first / kLanes];
    const long count = std::min<long>(kLanes, num_subgroups - first);
    const Ints size = nearest(vmin(vmax(magnitude(block.scale) / unit + 0.25f, splat(1)), splat(127)));
    const Ints multiplier = block.scale < 0 ? -size : size;
    const Vec inverse = 1 / (to_floats(multiplier) * unit);
    Bits codes[kSubgroup];
    for (int i = 0; i < kSubgroup; i++) codes[i] = (Bits)levels.code(block.values[i] * inverse);
    auto place = [&](const Matrix& to, int bytes) { return to.data + row * to.row_bytes + first * bytes; };
    for (int lane = 0; lane < count; lane++) place(a.sub_scales, 1)[lane] = char(multiplier[lane]);
    write_bits<4>(codes, 0, count, place(a.low_bits, 16));
    if (a.bits == 5) write_bits<1>(codes, 4, count, place(a.high_bits, 4));
    if (a.bits == 6) write_bits<2>(codes, 4, count, place(a.high_bits, 8));
  }
}

}  // namespace

EXPORT void round_to_levels(const RoundArguments& a, Worker& worker) {
  auto* blocks = reinterpret_cast<Subgroups*>(worker.scratch(ceil_div(a.width, kLanes * kSubgroup) * sizeof(Subgroups)));
  with_format(a.format, [&](auto format) {
    auto all_rows = [&](const auto& levels) {
      worker.for_each(a.num_rows, [&](long row) { round_row<decltype(format)>(a, levels, row, blocks); });
    };
    a.has_table ? all_rows(TableLevels(a)) : all_rows(EvenLevels(a));
  });
}
