#include "integer_tile.h"

#if defined(HAS_BYTE_PRODUCTS)

namespace {

template <Element kElement>
INLINE Bits shifted_levels(const char* run, int quad, Bits table) {
  const Bits codes = read_quad<code_bits(kElement)>(run, quad);
  if constexpr (kElement == kTable) return look_up(table, codes);
  else return kElement == kInt8 ? codes ^ level_shift(kFullReach) * kEachByte : codes;
}

enum Offsets { kNoOffsets, kOffsets, kZeroPoints };

// A lone row keeps up with memory only if it reads the scales as it comes to them, and does not ask what their format is.
// It holds each run's activations in registers for all the panels. Scales of one byte have super scales, and others none.
template <Element kElement, int kReach, int kParts, FactorFormat kScales, Offsets kKind>
void lone_row(const IntegerTask& task) {
  constexpr int kBits = code_bits(kElement), kRunBytes = kBits * kStepBytes;
  constexpr bool kHasSupers = kScales >= kInt8Factor;
  constexpr FactorFormat kOffsetFormat = kKind == kZeroPoints ? kInt8Factor : kScales;
  constexpr int kGroupBytes = factor_bytes(kScales) + (kKind ? factor_bytes(kOffsetFormat) : 0);
  struct Stream {
    Vec totals[kPanelVectors];
    const char *codes, *scales;
  } streams[4];
  PanelFactors supers[4];
  const Weight& w = task.weight;
  const long num_runs = ceil_div(w.in_features, kRun), runs_per_super = kHasSupers ? w.supers.size / kRun : num_runs;
  const Bits table = task.table;
  const int count = task.num_panels;
  for (int p = 0; p < count; p++) {
    Stream& stream = streams[p];
    stream.codes = w.data + task.panels[p] * num_runs * kRunBytes;
    stream.scales = w.groups.at(task.panels[p], 0);
    UNROLL for (int v = 0; v < kPanelVectors; v++) stream.totals[v] = Vec{};
  }
  const long lead = task.ahead.next[0] - streams[0].codes;
  const bool opens_pages = task.ahead.opens_pages;
  FactorCursor cursor(w.groups, 0);
  for (long run = 0, super = 0; run < num_runs; super++) {
    if (kHasSupers) w.supers.read(task.panels, count, super, supers);
    for (const long end = std::min(run + runs_per_super, num_runs); run < end; run++, cursor.advance(kRun / kParts)) {
      const IntegerRun* x = task.x + run;
      for (int p = 0; opens_pages && p < count; p++) Lookahead{{streams[p].codes + run * kRunBytes + lead}, 0, true}.steps(0, kBits, true);
      const Vec row_scale = splat(x->scale), row_sum = splat(x->sum);
      int p = 0;
      do {
        Stream* stream = streams + p;
        const char *codes = stream->codes + run * kRunBytes, *scales = stream->scales + long(cursor.group) * kParts * kGroupBytes;
        __builtin_prefetch(scales + kFactorLeadBytes, 0, 2);
        const char* later = opaque(codes + lead);
        UNROLL for (int step = 0; step < kBits; step++) __builtin_prefetch(later + step * kStepBytes, 0, 2);
        Vec totals[kPanelVectors];
        UNROLL for (int v = 0; v < kPanelVectors; v++) totals[v] = stream->totals[v];
        for_each_part<kParts>([&](auto part) __attribute__((always_inline)) {
          Ints sums[1][kPanelVectors];
          dot_quads<kReach, part * kQuads / kParts, kQuads / kParts>(sums, x, [&](int v, int quad) __attribute__((always_inline)) {
            return shifted_levels<kElement>(codes + v * sizeof(Bits), quad, table);
          });
          UNROLL for (int v = 0; v < kPanelVectors; v++) {
            Vec scale = read_factors<kScales>(scales + part * factor_bytes(kScales), v);
            if (kHasSupers) scale *= supers[p].scales[v];
            if constexpr (kKind != kNoOffsets) {
              Vec offset = read_factors<kOffsetFormat>(scales + factor_bytes(kScales), v);
              if (kHasSupers) offset *= supers[p].offsets[v];
              totals[v] = multiply_add(level_offset(offset, scale, middle_code(kElement), kKind == kZeroPoints), row_sum, totals[v]);
            }
            totals[v] = multiply_add(to_floats(sums[0][v]), scale * row_scale, totals[v]);
          }
        });
        UNROLL for (int v = 0; v < kPanelVectors; v++) stream->totals[v] = totals[v];
      } while (++p < count);
    }
  }
  for (int p = 0; p < count; p++)
    UNROLL for (int v = 0; v < kPanelVectors; v++) store(task.out + p * kPanel + v * kLanes, streams[p].totals[v]);
}

template <Element kElement, int kReach, int kParts, int kRows>
__attribute__((noinline)) void integer_tile_of(const IntegerTask& task) {
  constexpr int kBits = code_bits(kElement), kRunBytes = kBits * kStepBytes, kVectors = std::max(2, kPanelVectors);
  const long num_runs = ceil_div(task.weight.in_features, kRun), num_rows = task.num_rows, bytes_per_step = task.ahead.bytes_per_step;
  const bool opens_pages = task.ahead.opens_pages;
  const Bits table = task.table;
  const char* starts[2];
  for (int p = 0; p < 2; p++) starts[p] = task.weight.data + task.panels[p] * num_runs * kRunBytes;
  UNROLL for (int i = 0; i < kRows * 2 * kPanel; i += kLanes) store(task.out + i, Vec{});
  for (int first = 0; first < 2; first += kVectors / kPanelVectors) {
    const float *scales = task.scales + first * kPanel, *offsets = task.weight.groups.has_offsets() ? scales + num_runs * 2 * kPanel : nullptr;
    const char* codes[2] = {starts[first], starts[1]};
    Lookahead ahead{{task.ahead.next[first], task.ahead.next[1]}, bytes_per_step, opens_pages};
    float* const out = task.out + first * kPanel;
    for (const IntegerRun *x = task.x, *end = x + num_runs * num_rows; x < end; x += num_rows) {
      UNROLL for (int p = 0; p < kVectors / kPanelVectors; p++) ahead.steps(p, kBits, kRows <= 4);
      for_each_part<kParts>([&](auto part) __attribute__((always_inline)) {
        Ints sums[kRows][kVectors];
        dot_quads<kReach, part * kQuads / kParts, kQuads / kParts>(sums, x, [&](int v, int quad) __attribute__((always_inline)) {
          return shifted_levels<kElement>(codes[v / kPanelVectors] + v % kPanelVectors * sizeof(Bits), quad, table);
        });
        auto add = [&](const float*& factors, auto has_offsets) __attribute__((always_inline)) {
          float* totals = opaque(out);
          Vec own[kVectors], own_offsets[kVectors];
          UNROLL for (int v = 0; v < kVectors; v++) own[v] = load<Vec>(scales + v * kLanes), own_offsets[v] = load<Vec>(factors + v * kLanes);
          UNROLL for (int r = 0; r < kRows; r++) {
            const Vec row_scale = splat(x[r].scale), row_sum = splat(x[r].sum);
            UNROLL for (int v = 0; v < kVectors; v++) {
              float* place = totals + r * 2 * kPanel + v * kLanes;
              const Vec total = has_offsets ? multiply_add(own_offsets[v], row_sum, load<Vec>(place)) : load<Vec>(place);
              store(place, multiply_add(to_floats(sums[r][v]), own[v] * row_scale, total));
            }
          }
        };
        if (kParts == 1 && offsets) add(offsets, std::true_type()), offsets += 2 * kPanel;
        else add(scales, std::false_type());
        scales += 2 * kPanel;
      });
      codes[0] += kRunBytes, codes[1] += kRunBytes;
    }
  }
}

// Tall tiles come in a few heights only. The rows past the last read the next run's, and their results are dropped.
template <Element kElement, int kReach, int kParts, int kRows = kIntegerRows>
void integer_tile(const IntegerTask& task) {
  constexpr int kFewer = kRows > 4 ? kRows - 4 : kRows - 1;
  if (task.num_rows > kFewer) integer_tile_of<kElement, kReach, kParts, kRows>(task);
  else if constexpr (kFewer > 0) integer_tile<kElement, kReach, kParts, kFewer>(task);
}

// A kind of scales that has a `lone_row` of its own. The rarer kinds go through `integer_tile`.
template <FactorFormat kFormat, Offsets kKind = kNoOffsets>
struct Usual {
  static constexpr FactorFormat kScales = kFormat;
  static constexpr Offsets kOffsetKind = kKind;
  static bool fits(const Weight& w) {
    return w.groups.scale_format == kFormat && (!w.groups.has_offsets() ? kNoOffsets : w.has_zeros ? kZeroPoints : kOffsets) == kKind;
  }
};

template <Element kElement, int kReach, int kParts, class... Kinds>
IntegerTiles tiles_for(const Weight& w) {
  IntegerTiles tiles{integer_tile<kElement, kReach, kParts>, nullptr, level_shift(kReach)};
  ((Kinds::fits(w) ? tiles.lone_row = lone_row<kElement, kReach, kParts, Kinds::kScales, Kinds::kOffsetKind> : nullptr), ...);
  return tiles;
}

IntegerTiles choose_tiles(const Weight& w) {
  constexpr int kShort = kSumsIn16Bits ? 32 : kFullReach;
  using Small = Usual<kInt8Factor>;
  using SmallWithOffsets = Usual<kInt8Factor, kOffsets>;
  using Half = Usual<kFloat16Factor>;
  using Brain = Usual<kBFloat16Factor>;
  const bool is_halved = w.groups.size < kRun;
  switch (w.element) {
    case kUint4:
      return tiles_for<kUint4, 8, 1, Half, Brain, SmallWithOffsets, Usual<kFloat16Factor, kZeroPoints>, Usual<kBFloat16Factor, kZeroPoints>>(w);
    case kUint5: return tiles_for<kUint5, 16, 1, Small, SmallWithOffsets, Half>(w);
    case kUint6: return is_halved ? tiles_for<kUint6, 32, 2, Small>(w) : tiles_for<kUint6, 32, 1, Small>(w);
    case kInt8: return tiles_for<kInt8, kFullReach, 1, Half, Brain, Usual<kFloat32Factor>>(w);
  }
  if (is_halved) return tiles_for<kTable, kShort, 2, Usual<kFloat8Factor>>(w);
  return w.reach <= 32 ? tiles_for<kTable, kShort, 1, Small, Usual<kExponentFactor>>(w) : tiles_for<kTable, kFullReach, 1, Small, Half>(w);
}

}  // namespace

IntegerMatmul::IntegerMatmul(const Weight& w) : w_(w), tiles_(choose_tiles(w)) {
  typedef uint8_t Wrapping __attribute__((vector_size(sizeof(Bits))));
  table_ = (Bits)((Wrapping)w.repeated_table() + uint8_t(tiles_.shift));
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
    run.first_sums[half] = first_sum(tiles_.shift, front[half], back[half]);
  }
  if (w_.groups.size >= kRun) run.first_sums[0] = first_sum(tiles_.shift, front[0] + front[1], back[0] + back[1]);
  run.scale = scale, run.sum = scale * (front[0] + front[1] + back[0] + back[1]);
}

template <class F>
void IntegerMatmul::round(const RowReader<F>& read, long expert, IntegerRun* run, int stride) const {
  const float* input_scales = w_.input_scales_of(expert);
  // A run of nearly equal magnitudes may take a coarser scale. Its codes still average 63, which few other runs' do.
  const int most = w_.groups.size >= kRun ? most_magnitude(w_.reach) : 0;
  const float share = 127.f / (most - kRun / 4);  // leaves room for each code to round up
  auto round_run = [&](long k, const RowReader<F>& own) __attribute__((always_inline)) {
    Vec values[kRun / kLanes], peak = {}, bulk = {};
    UNROLL for (int v = 0; v < kRun / kLanes; v++) {
      values[v] = input_scales ? own(v * kLanes) * load<Vec>(input_scales + k + v * kLanes) : own(v * kLanes);
      peak = vmax(nan_to_infinity(magnitude(values[v])), peak);
      bulk = multiply_add(magnitude(values[v]), splat(share), bulk);
    }
    float top = std::max(lane_max(peak), 1e-30f);
    if (most) top = std::max({top, lane_sum(lane_numbers() & 2 ? bulk : Vec{}), lane_sum(lane_numbers() & 2 ? Vec{} : bulk)});
    const float inverse = 127 / top;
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

void IntegerMatmul::open(const long (&panels)[2], long num_rows, char* spare) {
  expanded_ = reinterpret_cast<float*>(spare);
  if (num_rows == 1 && has_lone_row()) return;
  const Stretch whole{panels, 2, 0, int(num_runs() * kRun), std::min<int>(w_.groups.size, kRun)};
  expand_factors(w_, whole, expanded_, expanded_ + num_runs() * 2 * kPanel);
}

void IntegerMatmul::multiply(int rows, const IntegerRun* x, const long* panels, int num_panels, const Lookahead& ahead, float* out) const {
  const IntegerTask task{w_, x, rows, num_panels, panels, expanded_, table_, ahead, out};
  (rows == 1 && has_lone_row() ? tiles_.lone_row : tiles_.any)(task);
}

#endif
