// A linear layer's weight: an even number of panels, one after another, and as many again for each further expert.
//
// A quantised weight is (level * scale + offset) * input scale. Its level is its code's entry in the table, or else the
// code less the middle one. codes.h has the order of the codes.
//
// A fixed-point panel's step holds 2 depths. `supers` has its units, and `groups` a FixedPanel for each panel, with which the
// exact weights can be restored. Its input scales are powers of two.
#pragma once

#include "codes.h"

// A weight that its code does not give exactly. It lies `gap` places in the panel after the one before.
struct __attribute__((packed)) Correction {
  uint8_t gap;
  uint16_t value;
};

struct FixedPanel {
  const Correction* corrections;  // null: the panel and its twin hold bfloat16, not codes
  int64_t num_corrections;
  float bulk_needed;  // by it and its twin (fixed_bound.h)
  int32_t log_sizes;  // the sum over its columns
};

// As in weights.py. An exponent is biased by 127.
enum FactorFormat { kFloat32Factor, kFloat16Factor, kBFloat16Factor, kInt16Factor, kInt8Factor, kExponentFactor, kFloat8Factor };

constexpr int factor_bytes(int64_t format) { return kPanel * (format == kFloat32Factor ? 4 : format < kInt8Factor ? 2 : 1); }

// A vector of the group's factors.
template <FactorFormat kFormat>
INLINE Vec read_factors(const char* group, int v) {
  const char* from = group + v * factor_bytes(kFormat) / kPanelVectors;
  if constexpr (kFormat == kFloat32Factor) return load<Vec>(from);
  else if constexpr (kFormat == kFloat16Factor) return from_float16(load<Halves>(from));
  else if constexpr (kFormat == kBFloat16Factor) return from_bfloat16(load<Halves>(from));
  else if constexpr (kFormat == kInt16Factor) return to_floats((Ints)from_bfloat16(load<Halves>(from)) >> 16);
  else if constexpr (kFormat == kInt8Factor) return to_floats(widen(load<LaneBytes>(from)));
  else if constexpr (kFormat == kExponentFactor) return (Vec)((Bits)widen(load<LaneBytes>(from)) << 23 & 0x7f800000);
  else return (Vec)((Bits)widen(load<LaneBytes>(from)) << 20 & 0x87f00000) * (1 / kMovedFloat8);
}

// A stored offset or zero point goes with the code. This gives the offset of the level.
INLINE Vec level_offset(Vec stored, Vec scale, int middle_code, bool is_zero_point) {
  return is_zero_point ? (splat(middle_code) - stored) * scale : multiply_add(splat(middle_code), scale, stored);
}

struct PanelFactors {
  Vec scales[kPanelVectors], offsets[kPanelVectors];
};

// What each `size` neighbouring inputs share, as [panel][count][a scale, and any offset][16 columns]. Were the offsets
// apart, a thread would read more streams than the processor follows.
struct Factors {
  char* data;  // may be null
  int64_t size, count, scale_format, offset_format;  // the last is -1 without offsets

  bool has_offsets() const { return offset_format >= 0; }
  long group_bytes() const { return factor_bytes(scale_format) + (has_offsets() ? factor_bytes(offset_format) : 0); }
  const char* at(long panel, long group) const { return data + (panel * count + group) * group_bytes(); }
  // One group of each panel, where both factors are floats of one format.
  void read(const long* panels, int num_panels, long group, PanelFactors* to) const;
};

constexpr int kFactorLeadBytes = 384;  // how far ahead they are asked for

// The group that a depth lies in, as the depth grows.
struct FactorCursor {
  int size, group, left;

  FactorCursor(const Factors& factors, int depth) : size(factors.size), group(depth / size), left(size - depth % size) {}
  INLINE void advance(int depths) {
    if ((left -= depths) == 0) left = size, group++;
  }
};

struct Weight {
  char* data;
  int64_t in_features, out_features, format, element;
  Factors groups, supers;  // the second multiply the first
  int64_t has_zeros;  // the offsets are zero points, which the scale multiplies
  const float* input_scales;  // [expert][depth]; may be null
  int8_t table[16];
  int64_t reach;  // the largest magnitude of a level
  const float* bias;  // may be null; padded like the panels

  long num_pairs() const { return ceil_div(out_features, 2 * kPanel); }

  template <class F>
  long depth() const {
    return round_up(in_features, element == kDense ? F::kPack : kRun);
  }
  template <class F>
  long panel_bytes() const {
    return depth<F>() * kPanel * (element == kDense ? 8 * sizeof(Stored<F>) : code_bits(element)) / 8;
  }
  template <class F>
  char* panel(long index) const {
    return data + index * panel_bytes<F>();
  }

  INLINE Bits repeated_table() const {
    Bits repeated;
    UNROLL for (int lane = 0; lane < kLanes; lane++) repeated[lane] = load<uint32_t>(table + lane % 4 * 4);
    return repeated;
  }
  const float* input_scales_of(long expert) const { return input_scales ? input_scales + expert * round_up(in_features, kRun) : nullptr; }

  float* units() const { return reinterpret_cast<float*>(supers.data); }
  FixedPanel& fixed_panel(long index) const { return reinterpret_cast<FixedPanel*>(groups.data)[index]; }
};

// Some depths of one or two panels, in parts that each lie within one group.
struct Stretch {
  const long* panels;
  int num_panels, start, end, part;
};

// Writes the scales, and the offsets if there are any, as [part][panel][16 columns].
void expand_factors(const Weight& w, const Stretch& stretch, float* scales, float* offsets);

// Writes a quantised panel in the weight's format.
void decode_panel(const Weight& w, long index, void* to);
void unpack_twelve_bits(const Weight& w, long index, uint16_t* to);

// What a fixed-point panel's codes stand for. A code has at most 8 significant bits, so each is a bfloat16.
inline void decode_fixed(const Weight& w, long index, const char* codes, uint16_t* to) {
  const float* balance = w.input_scales_of(index / (2 * w.num_pairs()));
  Vec units[kPanel / kLanes];
  std::memcpy(units, w.units() + index * kPanel, sizeof units);
  for (long k = 0, depth = w.depth<BFloat16>(); k < depth; k += 2, codes += kStepBytes, to += 2 * kPanel) {
    __builtin_prefetch(codes + 2048, 0, 2);
    const Vec even = splat(balance[k]), odd = splat(balance[k + 1]);
    UNROLL for (int v = 0; v < kPanel / kLanes; v++) {
      const Bits pair = load<Bits>(codes + v * sizeof pair);
      const Vec first = to_floats((Ints)(pair << 16) >> 16) * units[v] * even, second = to_floats((Ints)pair >> 16) * units[v] * odd;
      store(to + 2 * v * kLanes, (Bits)first >> 16 | (Bits)second);
    }
  }
}

inline const uint16_t* exact_panel(const Weight& w, long index, uint16_t* spare) {
  const FixedPanel panel = w.fixed_panel(index);
  if (!panel.corrections) return reinterpret_cast<const uint16_t*>(w.panel<BFloat16>(index));
  fetch(panel.corrections, panel.num_corrections * sizeof(Correction));
  decode_fixed(w, index, w.panel<BFloat16>(index), spare);
  uint16_t* place = spare;
  for (int i = 0; i < panel.num_corrections; i++) *(place += panel.corrections[i].gap) = panel.corrections[i].value;
  return spare;
}

// The panel in F: where it lies if it is dense, and otherwise decoded into `spare`.
template <class F>
INLINE const Stored<F>* dense_panel(const Weight& w, long index, Stored<F>* spare) {
  if constexpr (std::is_same_v<F, BFloat16>) {
    if (w.element == kFixed) return exact_panel(w, index, spare);
    if (w.element == kTwelveBits) return unpack_twelve_bits(w, index, spare), spare;
  }
  if (w.element == kDense) return reinterpret_cast<Stored<F>*>(w.panel<F>(index));
  decode_panel(w, index, spare);
  return spare;
}

// Writes a vector of columns at 4 neighbouring depths, from `to` on.
template <class F>
INLINE void write_depths(Stored<F>* to, int vector, const Vec (&values)[4]) {
  UNROLL for (int k = 0; k < 4; k += F::kPack) {
    Stored<F>* place = to + panel_index<F>(k, vector * kLanes);
    if constexpr (F::kPack == 1) F::write(place, values[k]);
    else store(place, (Bits)values[k] >> 16 | (Bits)values[k + 1]);  // they are bfloat16 already
  }
}
