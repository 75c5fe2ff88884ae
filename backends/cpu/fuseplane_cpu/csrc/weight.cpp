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

// Calls body(a number's bytes, a function that reads a vector of them). The codes are those of weights.py.
template <class Body>
INLINE void with_factor_format(int64_t code, Body body) {
  auto bytes = [](const char* from) { return widen(load<LaneBytes>(from)); };
  switch (code) {
    case 0: return body(4, [](const char* from) { return load<Vec>(from); });
    case 1: return body(2, [](const char* from) { return from_float16(load<Halves>(from)); });
    case 2: return body(2, [](const char* from) { return from_bfloat16(load<Halves>(from)); });
    case 3: return body(1, [=](const char* from) { return to_floats(bytes(from)); });
    case 4: return body(2, [](const char* from) { return to_floats((Ints)(widen(load<Halves>(from)) << 16) >> 16); });
    case 5: return body(1, [=](const char* from) { return (Vec)((Bits)bytes(from) << 24 >> 1); });  // an exponent
    default:  // E4M3, over kFloat8Unit
      return body(1, [](const char* from) {
        return from_float16(__builtin_convertvector(load<LaneBytes>(from), Halves) << 7 & 0xbf80);
      });
  }
}

constexpr int kFactorLeadBytes = 512;

// Writes combine(factor, its multiplier, place) at each place of `to`.
template <class Combine>
INLINE void expand(const Factors& factors, const Factors& supers, const Stretch& s, float* to, Combine combine) {
  const int size = factors.size, stride = s.num_panels * kPanel, part = s.part;
  for (int start = s.start, end, super = supers.data ? start / int(supers.size) : 0; start < s.end; start = end, super++) {
    end = supers.data ? std::min<long>(s.end, (super + 1) * supers.size) : s.end;
    const int first = start / size, count = (end - start + part - 1) / part;
    Vec multipliers[4][kPanelVectors];
    with_factor_format(supers.format, [&](int bytes, auto read) {
      for (int p = 0; p < s.num_panels; p++) {
        const char* from = supers.data + (s.panels[p] * supers.count + super) * kPanel * bytes;
        __builtin_prefetch(from + kFactorLeadBytes / 4, 0, 2);
        UNROLL for (int v = 0; v < kPanelVectors; v++) multipliers[p][v] = supers.data ? read(from + v * kLanes * bytes) : splat(1);
      }
    });
    with_factor_format(factors.format, [&](int bytes, auto read) {
      for (int p = 0; p < s.num_panels; p++) {
        const char* from = factors.data + (s.panels[p] * factors.count + first) * kPanel * bytes;
        float* place = to + p * kPanel;
        for (int i = 0, left = (first + 1) * size - start; i < count; i++, place += stride) {
          __builtin_prefetch(from + kFactorLeadBytes, 0, 2);
          UNROLL for (int v = 0; v < kPanelVectors; v++)
            store(place + v * kLanes, combine(read(from + v * kLanes * bytes), multipliers[p][v], place + v * kLanes));
          if ((left -= part) == 0) left = size, from += kPanel * bytes;
        }
      }
    });
    to += count * stride;
  }
}

// A run's levels, as [depth][vector].
template <int kBits>
INLINE void read_levels(const Weight& w, const char* run, Vec (&levels)[kRun][kPanelVectors]) {
  for (int v = 0; v < kPanelVectors; v++) {
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      Bits codes = read_quad<kBits>(run + v * sizeof(Bits), quad);
      if (kBits == 4 && w.element == kTable) codes = look_up(w.repeated_table(), codes);
      else codes = (Bits)((Bytes)codes - int8_t(w.middle_code()));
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
      for (int quad = 0; quad < kQuads; quad++)
        read_float8_step(run + quad * kStepBytes, [&](int k, int v, Vec values) { levels[4 * quad + k][v] = values; });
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

void expand_factors(const Weight& w, const Stretch& stretch, float* scales, float* offsets) {
  expand(w.scales, w.super_scales, stretch, scales, [](Vec scale, Vec super, float*) { return scale * super; });
  if (!w.offsets.data) return;
  // Offsets and zero points go with the code, whereas the kernels multiply its level.
  const Vec middle = splat(w.middle_code());
  expand(w.offsets, w.super_offsets, stretch, offsets, [=, has_zeros = w.has_zeros](Vec offset, Vec super, float* place) {
    const Vec scale = load<Vec>(scales + (place - offsets));
    return has_zeros ? (middle - offset) * scale : multiply_add(middle, scale, offset * super);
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
