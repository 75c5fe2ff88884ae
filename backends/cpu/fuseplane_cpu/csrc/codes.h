// How a quantised panel stores its codes: run after run of kRun depths, each in as many steps as a code has bits.
//
// A step is [16 columns][4 bytes]. A quad is the codes of 4 neighbouring depths, one in each byte of a column's lane.
// Narrow codes lie so that most quads need only a mask.
#pragma once

#include "tile.h"

// As in weights.py. A table's codes have 4 bits.
enum Element { kDense, kFixed, kFloat8, kInt8, kUint4, kTable, kUint5, kUint6, kTwelveBits };

constexpr int kStepBytes = 4 * kPanel, kQuads = kRun / 4, kPanelVectors = kPanel / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

constexpr int code_bits(int64_t element) {
  return element == kFixed ? 16 : element <= kInt8 ? 8 : element <= kTable ? 4 : element == kUint5 ? 5 : element == kUint6 ? 6 : 12;
}

constexpr int middle_code(int64_t element) { return element == kTable || element == kInt8 ? 0 : 1 << (code_bits(element) - 1); }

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

// E4M3's fields, moved into a float32's, give its value times this. Its subnormal numbers are then subnormal too.
constexpr float kMovedFloat8 = 0x1p-120f;

// Intel's processors take a hundred cycles over a subnormal factor. The sets that are mostly theirs first give each magnitude
// a fifth bit of exponent, in which all are normal. The compiler shares that work among a quad's depths.
#if defined(ISA_AVX512) || defined(ISA_AVX_VNNI)
constexpr float kFloat8Size = 8 * kMovedFloat8;
INLINE Vec read_float8(Bits quad, int depth) {
  typedef uint8_t Octets __attribute__((vector_size(sizeof(Bits))));
  constexpr uint8_t kGaps[16] = {0, 7, 14, 17, 20, 21, 22, 23, 24};  // to the new code, from each subnormal one and from the rest
  Bits gaps;
  UNROLL for (int lane = 0; lane < kLanes; lane++) gaps[lane] = load<uint32_t>(kGaps + lane % 4 * 4);
  const Octets size = (Octets)quad & 127, eight = Octets{} + 8;
  const Bits wide = (Bits)size + look_up(gaps, (Bits)(size < eight ? size : eight));
  const Bits fields = depth % 2 ? wide >> 4 : wide << 4, signs = depth % 2 ? quad : quad << 8;
  const Bits pair = (fields & 0x0ff00ff0) | (signs & ~0x0ff00ff0u);
  return (Vec)((depth < 2 ? pair << 16 : pair) & 0x8ff00000);
}
#else
constexpr float kFloat8Size = kMovedFloat8;
// One depth of a quad of E4M3 codes, times kFloat8Size. No code is read as NaN.
INLINE Vec read_float8(Bits quad, int depth) {
#if defined(ISA_AVX2)
  const Shorts even = dot_byte_pairs(Bits{} + 0x00100010, quad);  // Zen 2 has only one pipe that shifts
#else
  const Shorts even = (Shorts)(quad << 8) >> 4;
#endif
  const Bits pair = (Bits)(depth % 2 ? (Shorts)quad >> 4 : even);
  return (Vec)((depth < 2 ? pair << 16 : pair) & 0x87f00000);
}
#endif
