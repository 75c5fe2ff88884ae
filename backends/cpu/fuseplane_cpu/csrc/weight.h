// A linear layer's weight: an even number of panels, one after another, and as many again for each further expert.
//
// A quantised panel is a run of steps, each [16 columns][4 bytes]. A step holds 4 depths of 8-bit codes, or 8 of 4-bit
// ones, the first four in the low nibbles. Its scales and zeros lie apart, as [panel][group][16 columns].
//
// A fixed-point panel's step holds 2 depths, and `column_scales` has its units. Its `scales` are [expert][depth]: each
// input's weights were divided by that power of two, and the input is multiplied by it. Its `zeros` are a FixedPanel for
// each panel, with which the exact weights can be restored.
#pragma once

#include "tile.h"

enum Element { kDense, kInt8, kInt4, kFloat8, kFloat4, kFixed };  // as in weights.py

constexpr int kStepBytes = 4 * kPanel;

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

struct Weight {
  char* data;
  int64_t in_features, out_features, format, element;
  const char* scales;
  char* zeros;  // may be null; int8 for 4-bit codes, and int16 for 8-bit ones
  float* column_scales;  // may be null; NVFP4's second level, or the units of fixed point
  int64_t scale_format, group_size, num_groups;
  const float* bias;  // may be null; padded like the panels

  long num_pairs() const { return ceil_div(out_features, 2 * kPanel); }
  int bits() const { return element == kFixed ? 16 : element == kInt4 || element == kFloat4 ? 4 : 8; }
  int scale_bytes() const { return scale_format ? 2 : 4; }

  template <class F>
  long depth() const {
    return round_up(in_features, element == kDense ? F::kPack : kRun);
  }
  template <class F>
  long panel_bytes() const {
    return depth<F>() * kPanel * (element == kDense ? 8 * sizeof(Stored<F>) : bits()) / 8;
  }
  template <class F>
  char* panel(long index) const {
    return data + index * panel_bytes<F>();
  }

  const float* balance(long expert) const { return reinterpret_cast<const float*>(scales) + expert * round_up(in_features, kRun); }
  FixedPanel& fixed_panel(long index) const { return reinterpret_cast<FixedPanel*>(zeros)[index]; }

  // `place` counts columns through [panel][group][16].
  INLINE Vec scales_at(long place) const {
    if (scale_format == 0) return Float32::read(reinterpret_cast<const float*>(scales) + place);
    const uint16_t* from = reinterpret_cast<const uint16_t*>(scales) + place;
    return scale_format == 1 ? Float16::read(from) : BFloat16::read(from);
  }
  template <int kBits>
  INLINE Ints zeros_at(long place) const {
    if (kBits == 4) return widen(load<LaneBytes>(zeros + place));
    return (Ints)(widen(load<Halves>(zeros + 2 * place)) << 16) >> 16;
  }
};

template <Element kElement>
INLINE Vec decode_top(Bits top) {
  if (kElement == kInt8) return to_floats((Ints)top >> 24);
  if (kElement == kInt4) return to_floats((Ints)(top >> 28));
  return kElement == kFloat8 ? from_minifloat<4, 3>(top) : from_minifloat<2, 1>(top);
}

template <class F, Element kElement>
void decode_panel_of(const Weight& w, long index, Stored<F>* to) {
  constexpr int kBits = kElement == kInt4 || kElement == kFloat4 ? 4 : 8, kStep = 32 / kBits;
  const long depth = w.depth<F>();
  const char* codes = w.panel<F>(index);
  for (long group = 0, k = 0; group < w.num_groups; group++) {
    Vec scales[kPanel / kLanes], zeros[kPanel / kLanes];
    UNROLL for (int v = 0; v < kPanel / kLanes; v++) {
      const long place = (index * w.num_groups + group) * kPanel + v * kLanes;
      scales[v] = w.scales_at(place);
      if (w.column_scales) scales[v] *= load<Vec>(w.column_scales + index * kPanel + v * kLanes);
      zeros[v] = w.zeros ? to_floats(w.zeros_at<kBits>(place)) : splat(kElement == kInt4 ? 8 : 0);
    }
    for (const long end = group + 1 == w.num_groups ? depth : k + w.group_size; k < end; k += kStep, codes += kStepBytes) {
      __builtin_prefetch(codes + 2048, 0, 2);
      UNROLL for (int v = 0; v < kPanel / kLanes; v++) {
        const Bits word = load<Bits>(codes + v * sizeof(Bits));
        auto value = [&](int i) {
          const Vec code = decode_top<kElement>(word << (32 - kBits - i % 4 * 8 - i / 4 * 4));
          return (kElement == kInt8 || kElement == kInt4 ? code - zeros[v] : code) * scales[v];
        };
        UNROLL for (int i = 0; i < kStep; i += F::kPack) {
          Stored<F>* place = to + (k + i) * kPanel + v * kLanes * F::kPack;
          if constexpr (F::kPack == 1) F::write(place, value(i));
          else store(place, (Bits)F::round(value(i)) >> 16 | (Bits)F::round(value(i + 1)));
        }
      }
    }
  }
}

// What a fixed-point panel's codes stand for. A code has at most 8 significant bits, so each is a bfloat16.
inline void decode_fixed(const Weight& w, long index, const char* codes, uint16_t* to) {
  const float* balance = w.balance(index / (2 * w.num_pairs()));
  Vec units[kPanel / kLanes];
  std::memcpy(units, w.column_scales + index * kPanel, sizeof units);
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
  if constexpr (std::is_same_v<F, BFloat16>)
    if (w.element == kFixed) return exact_panel(w, index, spare);
  switch (w.element) {
    case kDense: return reinterpret_cast<Stored<F>*>(w.panel<F>(index));
    case kInt8: decode_panel_of<F, kInt8>(w, index, spare); break;
    case kInt4: decode_panel_of<F, kInt4>(w, index, spare); break;
    case kFloat8: decode_panel_of<F, kFloat8>(w, index, spare); break;
    default: decode_panel_of<F, kFloat4>(w, index, spare);
  }
  return spare;
}
