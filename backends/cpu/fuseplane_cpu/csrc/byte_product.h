// The inner product of the integer matmul, which is all of it that depends on the instruction set.
//
// Weights come as bytes, each a level plus `level_shift(reach)`, where no level's magnitude is above `reach`: 8, 16, 32 or
// kFullReach. The shift makes them unsigned for the instructions that want that, and a sum's first value undoes it.
#pragma once

#include "codes.h"

#if defined(HAS_BYTE_PRODUCTS)

constexpr int kFullReach = 128;

// One row's share of one run.
struct IntegerRun {
  int8_t codes[kRun];
  float scale, sum;  // of the values that the codes stand for
  int32_t first_sums[2];  // for the whole, or for each half
};

#if defined(HAS_QUADS)
constexpr bool kSumsIn16Bits = false;
constexpr int kIntegerRows = kLanes == 16 ? 12 : 4;
constexpr int level_shift(int reach) { return reach == kFullReach ? kQuadOffset : reach; }
// Given the sums of the codes in each quad's front pair and back pair.
INLINE int32_t first_sum(int shift, int front, int back) { return -shift * (front + back); }
#else
constexpr bool kSumsIn16Bits = true;  // so weights of a shorter reach are faster
constexpr int kIntegerRows = kLanes / 2;
constexpr int level_shift(int reach) { return reach == kFullReach ? 0 : reach; }
INLINE int32_t first_sum(int shift, int front, int back) { return uint16_t(-shift * front) | uint32_t(-shift * back) << 16; }
#endif

// The most that the magnitudes of a run's front pairs may sum to, and likewise its back pairs'. 0 if any will do.
constexpr int most_magnitude(int reach) { return kSumsIn16Bits && 16 < reach && reach <= 32 ? INT16_MAX / reach : 0; }

// With kParts of 2, each half of a run has a scale of its own, and there are no offsets.
template <int kParts, class Body>
INLINE void for_each_part(Body body) {
  body(std::integral_constant<int, 0>());
  if constexpr (kParts == 2) body(std::integral_constant<int, 1>());
}

// sums[r][v] = the levels of `weights(v, quad)` times x[r]'s codes, exactly, over a whole run or a half.
template <int kReach, int kFirst, int kCount, int kRows, int kVectors, class Weights>
INLINE void dot_quads(Ints (&sums)[kRows][kVectors], const IntegerRun* x, Weights weights) {
  auto each_sum = [&](auto body) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kVectors; v++) body(r, v);
  };
  auto each_product = [&](auto body) __attribute__((always_inline)) {
    UNROLL for (int quad = kFirst; quad < kFirst + kCount; quad++) {
      Bits columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) columns[v] = weights(v, quad);
      UNROLL for (int r = 0; r < kRows; r++) {
        const Bits values = Bits{} + load<uint32_t>(x[r].codes + 4 * quad);
        UNROLL for (int v = 0; v < kVectors; v++) body(r, v, columns[v], values);
      }
    }
  };
  auto start = [&](int r) { return Ints{} + x[r].first_sums[kFirst / kCount]; };
#if defined(HAS_QUADS)
  each_sum([&](int r, int v) { sums[r][v] = start(r); });
  each_product([&](int r, int v, Bits columns, Bits values) { add_quads(sums[r][v], columns, values); });
#else
  if constexpr (kReach == kFullReach) {
    each_sum([&](int r, int v) { sums[r][v] = Ints{}; });
    // Moving the weights' signs to the activations keeps a pair of products within 16 bits.
    each_product([&](int r, int v, Bits columns, Bits values) {
      const Shorts pairs = dot_byte_pairs(with_signs(columns, columns), with_signs(values, columns));
      pin(sums[r][v] += dot_short_pairs(pairs, Shorts{} + 1));
    });
  } else {
    // A 16-bit sum may wrap on its way, but `most_magnitude` keeps its end in range.
    typedef uint16_t Wrapping __attribute__((vector_size(sizeof(Shorts))));
    Wrapping halves[kRows][kVectors];
    each_sum([&](int r, int v) { halves[r][v] = (Wrapping)start(r); });
    each_product([&](int r, int v, Bits columns, Bits values) { pin(halves[r][v] += (Wrapping)dot_byte_pairs(columns, values)); });
    each_sum([&](int r, int v) { sums[r][v] = dot_short_pairs((Shorts)halves[r][v], Shorts{} + 1); });
  }
#endif
}

#endif
