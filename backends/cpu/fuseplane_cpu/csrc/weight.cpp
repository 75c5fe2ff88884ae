// Moving a weight into and out of its panels.
#include "weight.h"

#include "team.h"

namespace {

struct PackArguments {
  Matrix source;
  int64_t first_column, num_columns;
  Weight weight;  // zeroed; dense, or to be converted to fixed point
};

// Each source row is a column's units of 1, 2 or 4 bytes. They go side by side, a run's worth at a time.
struct InterleaveArguments {
  Matrix source;
  int64_t source_bytes, first_column, num_columns;
  char* panels;
  int64_t panel_bytes, unit_bytes, units_per_run, run_bytes;
};

// Each run holds 4 steps of the codes' low bits and then their high bits, in the order of `LinearTensors`.
struct ArrangeArguments {
  char* runs;
  int64_t num_runs, bits;
};

struct EmbeddingArguments {
  const int32_t* num_rows;
  const int32_t* ids;
  Matrix out;
  Weight weight;
  int64_t first_id;  // ids outside the table are another rank's, and give zeros
};

// Calls copy(place in the row, place in the panel's column, bytes), in whole packs where it can.
template <class F, class Copy>
INLINE void along_column(long width, Copy copy) {
  long k = 0;
  for (; k + F::kPack <= width; k += F::kPack) copy(k, k * kPanel, F::kPack * sizeof(Stored<F>));
  if (k < width) copy(k, k * kPanel, sizeof(Stored<F>));
}

template <class Unit>
void interleave_row(const InterleaveArguments& a, const char* from, char* to) {
  const long whole = a.source_bytes / sizeof(Unit), per_run = a.units_per_run;
  const long gap = a.run_bytes - per_run * kPanel * sizeof(Unit);
  for (long unit = 0, left = per_run; unit < whole; unit++, from += sizeof(Unit), to += kPanel * sizeof(Unit)) {
    store(to, load<Unit>(from));
    if (--left == 0) left = per_run, to += gap;
  }
  std::memcpy(to, from, a.source_bytes % sizeof(Unit));
}

template <int kBits>
void arrange_run(char* run) {
  // One quad's share of the steps that have `bits` of each code.
  auto spread = [](const char* steps, int bits, int quad) {
    const Bits word = load<Bits>(steps + quad * bits / 8 * kStepBytes) >> quad * bits % 8 * 4;
    Bits bytes = {};
    UNROLL for (int i = 0; i < 4; i++) bytes |= (word >> i * bits & ((1 << bits) - 1)) << 8 * i;
    return bytes;
  };
  for (char* columns = run; columns < run + kStepBytes; columns += sizeof(Bits)) {
    Bits quads[kQuads];
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      quads[quad] = spread(columns, 4, quad);
      if (kBits > 4) quads[quad] |= spread(columns + 4 * kStepBytes, kBits - 4, quad) << 4;
    }
    write_quads<kBits>(columns, quads);
  }
}

template <int kFormat = kFloat8Factor, class Body>
INLINE void with_factor_format(int64_t format, Body body) {
  if (format == kFormat) body(std::integral_constant<FactorFormat, FactorFormat(kFormat)>());
  else if constexpr (kFormat > 0) with_factor_format<kFormat - 1>(format, body);
}

// Calls use(place, values) for each vector of the stretch's scales or offsets, times their super factors.
template <bool kOffsets, class Use>
INLINE void expand(const Weight& w, const Stretch s, Use use) {
  const Factors &groups = w.groups, &supers = w.supers;
  const long group_bytes = groups.group_bytes(), skip = kOffsets ? factor_bytes(groups.scale_format) : 0;
  const char* starts[2] = {groups.at(s.panels[0], 0) + skip, groups.at(s.panels[s.num_panels - 1], 0) + skip};
  FactorCursor own(groups, s.start);
  PanelFactors multipliers[2];
  std::fill_n(multipliers->scales, sizeof multipliers / sizeof(Vec), splat(1));
  for (int k = s.start, place = 0, super = supers.data ? k / int(supers.size) : 0; k < s.end; super++) {
    const int end = supers.data ? std::min<long>(s.end, (super + 1) * supers.size) : s.end;
    if (supers.data) supers.read(s.panels, s.num_panels, super, multipliers);
    with_factor_format(kOffsets ? groups.offset_format : groups.scale_format, [&](auto format) __attribute__((always_inline)) {
      for (; k < end; k += s.part, own.advance(s.part)) {
        UNROLL for (int p = 0; p < 2; p++) {
          if (p == s.num_panels) break;
          const char* from = starts[p] + own.group * group_bytes;
          if (!kOffsets) __builtin_prefetch(from + groups.count * group_bytes, 0, 2);  // the next panel's
          UNROLL for (int v = 0; v < kPanelVectors; v++, place += kLanes)
            use(place, read_factors<format>(from, v) * (kOffsets ? multipliers[p].offsets : multipliers[p].scales)[v]);
        }
      }
    });
  }
}

// A run's levels, as [depth][vector].
template <int kBits>
INLINE void read_levels(const Weight& w, const char* run, Vec (&levels)[kRun][kPanelVectors]) {
  for (int v = 0; v < kPanelVectors; v++) {
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      Bits codes = read_quad<kBits>(run + v * sizeof(Bits), quad);
      if (kBits == 4 && w.element == kTable) codes = look_up(w.repeated_table(), codes);
      else codes = (Bits)((Bytes)codes - int8_t(middle_code(w.element)));
      UNROLL for (int i = 0; i < 4; i++) levels[4 * quad + i][v] = to_floats((Ints)(codes << (24 - 8 * i)) >> 24);
    }
  }
}

void read_levels(const Weight& w, const char* run, Vec (&levels)[kRun][kPanelVectors]) {
  switch (w.element) {
    case kInt8: return read_levels<8>(w, run, levels);
    case kUint5: return read_levels<5>(w, run, levels);
    case kUint6: return read_levels<6>(w, run, levels);
    case kFloat8:
      for (int k = 0; k < kRun; k++)
        for (int v = 0; v < kPanelVectors; v++)
          levels[k][v] = read_float8(load<Bits>(run + k / 4 * kStepBytes + v * sizeof(Bits)), k % 4) * (1 / kFloat8Size);
      return;
    default: read_levels<4>(w, run, levels);
  }
}

template <class F>
void decode_panel_as(const Weight& w, long index, Stored<F>* to) {
  constexpr int kPart = 8, kStretch = 8 * kRun;
  const char* run = w.panel<F>(index);
  const float* input_scales = w.input_scales_of(index / (2 * w.num_pairs()));
  Vec scales[kStretch / kPart][kPanelVectors], offsets[kStretch / kPart][kPanelVectors] = {}, levels[kRun][kPanelVectors];
  for (int k = 0, depth = w.depth<F>(); k < depth; k += 4) {
    if (k % kStretch == 0)
      expand_factors(w, {&index, 1, k, std::min(k + kStretch, depth), kPart}, (float*)scales, (float*)offsets);
    if (k % kRun == 0) read_levels(w, run, levels), run += code_bits(w.element) * kStepBytes;
    __builtin_prefetch(run + 2048 + k % kRun * kPanel, 0, 2);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const int part = k % kStretch / kPart;
      Vec values[4];
      UNROLL for (int i = 0; i < 4; i++) {
        const Vec value = multiply_add(levels[k % kRun + i][v], scales[part][v], offsets[part][v]);
        values[i] = F::round(input_scales ? value * input_scales[k + i] : value);
      }
      write_depths<F>(to + k * kPanel, v, values);
    }
  }
}

}  // namespace

void Factors::read(const long* panels, int num_panels, long group, PanelFactors* to) const {
  with_factor_format<kBFloat16Factor>(scale_format, [&](auto format) __attribute__((always_inline)) {
    const long stride = factor_bytes(format) << has_offsets(), offsets = stride - factor_bytes(format);
    for (int p = 0; p < num_panels; p++) {
      const char* from = data + (panels[p] * count + group) * stride;
      __builtin_prefetch(from + 2 * stride, 0, 2);
      UNROLL for (int v = 0; v < kPanelVectors; v++) to[p].scales[v] = read_factors<format>(from, v), to[p].offsets[v] = read_factors<format>(from + offsets, v);
    }
  });
}

void expand_factors(const Weight& w, const Stretch& stretch, float* scales, float* offsets) {
  expand<false>(w, stretch, [=](int place, Vec scale) { store(scales + place, scale); });
  if (!w.groups.has_offsets()) return;
  expand<true>(w, stretch, [=, middle = middle_code(w.element), has_zeros = w.has_zeros](int place, Vec offset) {
    store(offsets + place, level_offset(offset, load<Vec>(scales + place), middle, has_zeros));
  });
}

void decode_panel(const Weight& w, long index, void* to) {
  with_format(w.format, [&](auto format) { decode_panel_as<decltype(format)>(w, index, static_cast<Stored<decltype(format)>*>(to)); });
}

EXPORT void interleave(const InterleaveArguments& a, Worker& worker) {
  const auto place_row = a.unit_bytes == 1 ? interleave_row<uint8_t> : a.unit_bytes == 2 ? interleave_row<uint16_t> : interleave_row<uint32_t>;
  worker.for_each(a.num_columns, [&](long row) {
    const long column = a.first_column + row;
    place_row(a, a.source.data + row * a.source.row_bytes, a.panels + column / kPanel * a.panel_bytes + column % kPanel * a.unit_bytes);
  });
}

EXPORT void arrange_codes(const ArrangeArguments& a, Worker& worker) {
  const auto arrange = a.bits == 4 ? arrange_run<4> : a.bits == 5 ? arrange_run<5> : arrange_run<6>;
  worker.for_each(a.num_runs, [&](long run) { arrange(a.runs + run * a.bits * kStepBytes); });
}

EXPORT void pack_linear(const PackArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    worker.for_each(ceil_div(a.num_columns, kPanel), [&](long task) {
      for (long row = task * kPanel; row < std::min<long>((task + 1) * kPanel, a.num_columns); row++) {
        const long column = a.first_column + row;
        const Stored<F>* from = a.source.row<F>(row);
        Stored<F>* to = reinterpret_cast<Stored<F>*>(a.weight.panel<F>(column / kPanel)) + column % kPanel * F::kPack;
        along_column<F>(a.weight.in_features, [=](long k, long place, size_t bytes) { std::memcpy(to + place, from + k, bytes); });
      }
    });
  });
}

EXPORT void embedding(const EmbeddingArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    auto* spare = reinterpret_cast<Stored<F>*>(worker.scratch(a.weight.depth<F>() * kPanel * sizeof(Stored<F>)));
    worker.for_each(*a.num_rows, [&](long row) {
      const long id = a.ids[row] - a.first_id;
      Stored<F>* to = a.out.row<F>(row);
      if (id < 0 || id >= a.weight.out_features) return (void)std::fill_n(to, a.weight.in_features, 0);
      const Stored<F>* from = dense_panel<F>(a.weight, id / kPanel, spare) + id % kPanel * F::kPack;
      along_column<F>(a.weight.in_features, [=](long k, long place, size_t bytes) { std::memcpy(to + k, from + place, bytes); });
    });
  });
}
