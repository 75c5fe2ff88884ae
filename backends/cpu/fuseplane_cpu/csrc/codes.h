// How a quantised panel stores its codes: run after run of kRun depths, each in as many steps as a code has bits.
//
// A step is [16 columns][4 bytes]. A quad is the codes of 4 neighbouring depths, one in each byte of a column's lane.
// Narrow codes lie so that most quads need only a mask. FP8's steps are [2][16 columns][2 depths] instead.
#pragma once

#include "tile.h"

// As in weights.py. A table's codes have 4 bits.
enum Element { kDense, kFixed, kFloat8, kInt8, kUint4, kTable, kUint5, kUint6 };

constexpr int kStepBytes = 4 * kPanel, kQuads = kRun / 4, kPanelVectors = kPanel / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

constexpr int code_bits(int64_t element) {
  return element == kFixed ? 16 : element <= kInt8 ? 8 : element <= kTable ? 4 : element == kUint5 ? 5 : 6;
}

// `run` points at some columns of a run's first step.
template <int kBits>
INLINE Bits read_quad(const char* run, int quad) {
  auto field = [=](int step, int shift, uint32_t mask) { return load<Bits>(run + step * kStepBytes) >> shift & mask * kEachByte; };
  if constexpr (kBits == 4) {
    return field(quad / 2, quad % 2 * 4, 15);
  } else if constexpr (kBits == 5) {
    if (quad < 5) return field(quad, 0, 31);
    return field(quad - 5, 3, 28) | (quad < 7 ? field(quad - 2, 5, 3) : field(3, 6, 2) | field(4, 7, 1));
  } else if constexpr (kBits == 6) {
    const int first = quad / 4 * 3;
    return quad % 4 < 3 ? field(first + quad % 4, 0, 63) : field(first, 2, 48) | field(first + 1, 4, 12) | field(first + 2, 6, 3);
  } else {
    return field(quad, 0, 255);
  }
}

template <int kBits>
INLINE void write_quads(char* run, const Bits (&quads)[kQuads]) {
  auto field = [&](int quad, uint32_t mask, int shift) { return (quads[quad] & mask * kEachByte) << shift; };
  auto step_at = [&](int step) {
    if (kBits == 4) return quads[2 * step] | quads[2 * step + 1] << 4;
    if (kBits == 5) return quads[step] | (step < 3 ? field(step + 5, 28, 3) : field(step + 2, 3, 5) | field(7, 5 - step, step + 3));
    return quads[step + step / 3] | field(step / 3 * 4 + 3, 48 >> step % 3 * 2, 2 + step % 3 * 2);
  };
  UNROLL for (int step = 0; step < kBits; step++) store(run + step * kStepBytes, step_at(step));
}

// E4M3's exponent and mantissa, moved into a float16's, give its value over this. No code is read as NaN.
constexpr float kFloat8Unit = 256;

// Calls use(depth, vector of columns, values) for the 4 depths of an FP8 step, in order for each column.
template <class Use>
INLINE void read_float8_step(const char* step, Use use) {
  UNROLL for (int piece = 0; piece < kPanelVectors; piece++) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Shorts))));
    const Pairs pairs = load<Pairs>(step + piece * sizeof(Pairs));
    const Pairs moved[2] = {(Pairs)((Shorts)(pairs << 8) >> 1) & 0xbf80, (Pairs)((Shorts)pairs >> 1) & 0xbf80};
    UNROLL for (int half = 0; half < 2; half++) {
      const int place = 2 * piece + half;
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const Halves values = load<Halves>(reinterpret_cast<const char*>(moved + odd) + half * sizeof(Halves));
        use(place / kPanelVectors * 2 + odd, place % kPanelVectors, from_float16(values));
      }
    }
  }
}
