// The matmul on FP8 weights, with the activations as they are. Each group's products with the bare codes are one running
// sum, which is then scaled and added to the total. So a tile that decodes as it goes has the bits of one that does not.
#pragma once

#include "weight.h"

constexpr int kFloat8Rows = 2;  // the most for which decoding is better done in the tile

// As `tile_of`, from the codes. `x` and `codes` start at the same run.
template <int kRows, int kCount>
__attribute__((noinline)) void float8_tile_of(const float* x, long depth, const char* const* codes, const Lookahead& ahead, float* out) {
  // The weights are read small. This keeps their products in range, for activations from 2^-60 to 2^63.
  constexpr float kLift = 0x1p64f;
  constexpr int kVectors = kCount * kPanelVectors;
  Vec sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Vec{};
  for (long run = 0; run < depth; run += kRun, x += kRows * kRun) {
    alignas(64) float lifted[kRows * kRun];
    UNROLL for (int i = 0; i < kRows * kRun; i += kLanes) store(lifted + i, load<Vec>(x + i) * kLift);
    for (int p = 0; ahead.opens_pages && p < kCount; p++) Lookahead{{ahead.next[p] + run * kPanel}, 0, true}.steps(0, kQuads, true);
    for (long k = 0; k < kRun; k += 4) {
      UNROLL for (int p = 0; p < kCount; p++) {
        __builtin_prefetch(ahead.next[p] + (run + k) * kPanel, 0, 2);
        UNROLL for (int i = 0; i < 4; i++) {
          UNROLL for (int v = 0; v < kPanelVectors; v++) {
            const Vec columns = read_float8(load<Bits>(codes[p] + (run + k) * kPanel + v * sizeof(Bits)), i);
            UNROLL for (int r = 0; r < kRows; r++) add_product(sums[r][p * kPanelVectors + v], columns, lifted[r * kRun + k + i]);
          }
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; r++)
    UNROLL for (int v = 0; v < kVectors; v++) store(out + (r * kVectors + v) * kLanes, sums[r][v] * (1 / (kFloat8Size * kLift)));
}

// The bare codes as a panel of F, which holds them exactly.
template <class F>
void widen_float8(const char* codes, long depth, Stored<F>* to) {
  for (long k = 0; k < depth; k += 4, codes += kStepBytes, to += 4 * kPanel) {
    __builtin_prefetch(codes + 1024, 0, 2);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Bits quad = load<Bits>(codes + v * sizeof quad);
      Vec values[4];
      UNROLL for (int i = 0; i < 4; i++) values[i] = read_float8(quad, i) * (1 / kFloat8Size);
      write_depths<F>(to, v, values);
    }
  }
}
