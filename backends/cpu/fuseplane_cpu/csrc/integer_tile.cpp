#include "integer_tile.h"

#if defined(HAS_BYTE_PRODUCTS)

namespace {

constexpr int kRunsAtOnce = 16;  // whose scales a lone tile expands

// With kParts of 2, each half of a run has a scale of its own.
template <Element kElement, int kReach, int kParts, int kRows>
__attribute__((noinline)) void integer_tile_of(IntegerTask& task) {
  constexpr int kBits = code_bits(kElement), kRunBytes = kBits * kStepBytes, kVectors = std::max(2, kPanelVectors);
  const int num_panels = kRows == 1 ? task.num_panels : 2, num_rows = task.num_rows;
  const long bytes_per_step = kRows == 1 ? kStepBytes : task.ahead.bytes_per_step;
  const bool opens_pages = task.ahead.opens_pages;
  const Bits table = task.table;
  const float *scales = task.scales, *offsets = task.offsets;
  float* const out = task.out;
  const IntegerRun* x = task.x;
  for (long run = 0, num_runs = task.num_runs; run < num_runs; run++, x += num_rows, scales += (kParts - 1) * num_panels * kPanel) {
    for (int panel = 0; panel < num_panels; panel += kVectors / kPanelVectors, scales += kVectors * kLanes) {
      const char* codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        const int own = panel + v / kPanelVectors;
        codes[v] = task.codes[own] + run * kRunBytes + v % kPanelVectors * sizeof(Bits);
        if (v % kPanelVectors == 0)
          Lookahead{{task.ahead.next[own] + run * kBits * bytes_per_step}, bytes_per_step, opens_pages}.steps(0, kBits, kRows <= 4);
      }
      auto weights = [&](int v, int quad) __attribute__((always_inline)) {
        const Bits plain = read_quad<kBits>(codes[v], quad);
        if constexpr (kElement == kTable) return look_up(table, plain);
        else return kElement == kInt8 ? plain ^ level_shift(kFullReach) * kEachByte : plain;
      };
      auto add_part = [&](auto part) __attribute__((always_inline)) {
        Ints sums[kRows][kVectors];
        dot_quads<kReach, part * kQuads / kParts, kQuads / kParts>(sums, x, weights);
        float* totals = opaque(out + panel * kPanel);
        Vec own[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) own[v] = load<Vec>(scales + part * num_panels * kPanel + v * kLanes);
        UNROLL for (int r = 0; r < kRows; r++) {
          const Vec row_scale = splat(x[r].scale);
          UNROLL for (int v = 0; v < kVectors; v++) {
            float* total = totals + r * 2 * kPanel + v * kLanes;
            store(total, multiply_add(to_floats(sums[r][v]), own[v] * row_scale, load<Vec>(total)));
          }
        }
      };
      if (kParts == 1 && offsets) {
        float* totals = opaque(out + panel * kPanel);
        Vec own[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) own[v] = load<Vec>(offsets + v * kLanes);
        UNROLL for (int r = 0; r < kRows; r++) {
          const Vec sum = splat(x[r].sum);
          UNROLL for (int v = 0; v < kVectors; v++) {
            float* total = totals + r * 2 * kPanel + v * kLanes;
            store(total, multiply_add(own[v], sum, load<Vec>(total)));
          }
        }
        offsets += kVectors * kLanes;
      }
      add_part(std::integral_constant<int, 0>());
      if constexpr (kParts == 2) add_part(std::integral_constant<int, 1>());
    }
  }
}

// Tall tiles come in a few heights only. The rows past the last read the next run's, and their results are dropped.
template <Element kElement, int kReach, int kParts = 1, int kRows = kIntegerRows>
void integer_tile(IntegerTask& task) {
  constexpr int kFewer = kRows > 4 ? kRows - 4 : kRows - 1;
  if (task.num_rows > kFewer) integer_tile_of<kElement, kReach, kParts, kRows>(task);
  else if constexpr (kFewer > 0) integer_tile<kElement, kReach, kParts, kFewer>(task);
}

}  // namespace

IntegerMatmul::IntegerMatmul(const Weight& w) : w_(w), part_(std::min<int>(w.scales.size, kRun)) {
  constexpr int kShort = kSumsIn16Bits ? 16 : kFullReach, kMiddling = kSumsIn16Bits ? 32 : kFullReach;
  const bool is_halved = part_ < kRun;
  auto use = [&](auto tile, int reach) { tile_ = tile, shift_ = level_shift(reach); };
  if (w.element == kUint4) use(integer_tile<kUint4, 8>, 8);
  else if (w.element == kUint5) use(integer_tile<kUint5, 16>, 16);
  else if (w.element == kUint6) use(is_halved ? integer_tile<kUint6, 32, 2> : integer_tile<kUint6, 32>, 32);
  else if (w.element == kInt8) use(integer_tile<kInt8, kFullReach>, kFullReach);
  else if (is_halved) use(integer_tile<kTable, kMiddling, 2>, kMiddling);
  else if (w.reach <= 16) use(integer_tile<kTable, kShort>, kShort);
  else if (w.reach <= 32) use(integer_tile<kTable, kMiddling>, kMiddling);
  else use(integer_tile<kTable, kFullReach>, kFullReach);
  typedef uint8_t Wrapping __attribute__((vector_size(sizeof(Bits))));
  table_ = (Bits)((Wrapping)w.repeated_table() + uint8_t(shift_));
}

INLINE void IntegerMatmul::finish(IntegerRun& run, float scale) const {
  constexpr uint64_t kSigns = 0x8080808080808080, kEvenBytes = 0x00ff00ff00ff00ff;
  // A half's sums of each quad's front pair and back pair. Made unsigned, several can be added in one word.
  int front[2], back[2];
  UNROLL for (int half = 0; half < 2; half++) {
    uint64_t pairs = 0;
    UNROLL for (int i = 0; i < 4; i++) pairs += (load<uint64_t>(run.codes + 16 * half + i / 2 * 8) ^ kSigns) >> i % 2 * 8 & kEvenBytes;
    pairs += pairs >> 32;
    front[half] = uint16_t(pairs) - 8 * 128, back[half] = uint16_t(pairs >> 16) - 8 * 128;
    run.first_sums[half] = first_sum(shift_, front[half], back[half]);
  }
  run.first_sums[2] = first_sum(shift_, front[0] + front[1], back[0] + back[1]);
  run.scale = scale, run.sum = scale * (front[0] + front[1] + back[0] + back[1]);
}

template <class F>
void IntegerMatmul::round(const RowReader<F>& read, long expert, IntegerRun* run, int stride) const {
  const float* input_scales = w_.input_scales_of(expert);
  auto round_run = [&](long k, const RowReader<F>& own) __attribute__((always_inline)) {
    Vec values[kRun / kLanes], peak = {};
    UNROLL for (int v = 0; v < kRun / kLanes; v++) {
      values[v] = input_scales ? own(v * kLanes) * load<Vec>(input_scales + k + v * kLanes) : own(v * kLanes);
      peak = vmax(nan_to_infinity(magnitude(values[v])), peak);
    }
    const float top = std::max(lane_max(peak), 1e-30f), inverse = 127 / top;
    typedef int32_t RunInts __attribute__((vector_size(4 * kRun)));
    typedef int16_t RunShorts __attribute__((vector_size(2 * kRun)));
    typedef int8_t RunBytes __attribute__((vector_size(kRun), aligned(1)));
    RunInts rounded;  // in the low bytes, as in `nearest`
    UNROLL for (int v = 0; v < kRun / kLanes; v++) reinterpret_cast<Vec*>(&rounded)[v] = values[v] * inverse + 0x1.8p23f;
    *reinterpret_cast<RunBytes*>(run->codes) = __builtin_convertvector(__builtin_convertvector(rounded, RunShorts), RunBytes);
    finish(*run, top == INFINITY ? NAN : top * (1.f / 127));
    run += stride;
  };
  const long width = w_.in_features, whole = width / kRun * kRun;
  for (long k = 0; k < whole; k += kRun) round_run(k, read.part(k, kRun));
  if (whole < width) round_run(whole, read.part(whole, width - whole));
}

template void IntegerMatmul::round(const RowReader<Float32>&, long, IntegerRun*, int) const;
template void IntegerMatmul::round(const RowReader<Float16>&, long, IntegerRun*, int) const;
template void IntegerMatmul::round(const RowReader<BFloat16>&, long, IntegerRun*, int) const;

void IntegerMatmul::copy(const int8_t* codes, float scale, IntegerRun* run, int stride) const {
  for (long k = 0; k < w_.in_features; k += kRun, run += stride) {
    std::memset(run->codes, 0, kRun);
    std::memcpy(run->codes, codes + k, std::min<long>(kRun, w_.in_features - k));
    finish(*run, std::memchr(run->codes, kNanCode, kRun) ? NAN : scale);
  }
}

void IntegerMatmul::open(const long (&panels)[2], char* spare) {
  if ((expanded_ = reinterpret_cast<float*>(spare)))
    expand_factors(w_, {panels, 2, 0, int(num_runs() * kRun), part_}, expanded_, expanded_ + num_runs() * 2 * kPanel);
}

void IntegerMatmul::multiply(int rows, const IntegerRun* x, const long* panels, int num_panels, const Lookahead& ahead, float* out) const {
  alignas(64) float own[2 * kRunsAtOnce * 4 * kPanel];
  const long count = num_runs(), at_once = expanded_ ? count : kRunsAtOnce, steps = code_bits(w_.element);
  float *scales = expanded_ ? expanded_ : own, *offsets = scales + at_once * num_panels * kPanel;
  IntegerTask task{x, rows, 0, num_panels, {}, scales, w_.offsets.data ? offsets : nullptr, table_, ahead, out};
  for (int p = 0; p < num_panels; p++) task.codes[p] = w_.data + panels[p] * count * steps * kStepBytes;
  std::fill_n(out, (rows > 4 ? round_up(rows, 4) : rows) * num_panels * kPanel, 0.f);
  for (int run = 0; run < count; run += at_once, task.x += at_once * rows) {
    task.num_runs = std::min(at_once, count - run);
    if (!expanded_) expand_factors(w_, {panels, num_panels, run * kRun, (run + task.num_runs) * kRun, part_}, scales, offsets);
    tile_(task);
    for (int p = 0; p < num_panels; p++) task.codes[p] += at_once * steps * kStepBytes, task.ahead.next[p] += at_once * steps * ahead.bytes_per_step;
  }
}

#endif
