// The matmul on FP8 weights, with the activations as they are. Each group's products with the bare codes are one running
// sum, which is then scaled and added to the total. So a tile that decodes as it goes has the bits of one that does not.
#pragma once

#include "weight.h"

constexpr int kFloat8Rows = 2;  // the most for which decoding is better done in the tile

// As `tile_of`, from the codes. `x` and `codes` start at the same run.
template <int kRows, int kCount>
__attribute__((noinline)) void float8_tile_of(const float* x, long depth, const char* const* codes, const Lookahead& lookahead, float* out) {
  Lookahead ahead = lookahead;
  ahead.bytes_per_step = kStepBytes;
  Vec sums[kRows][kCount * kPanelVectors];
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kCount * kPanelVectors; v++) sums[r][v] = Vec{};
  for (long run = 0; run < depth; run += kRun, x += kRows * kRun) {
    UNROLL for (int p = 0; p < kCount; p++) if (ahead.opens_pages) ahead.steps(p, kQuads, true);
    for (long k = 0; k < kRun; k += 4) {
      UNROLL for (int p = 0; p < kCount; p++) {
        __builtin_prefetch(lookahead.next[p] + (run + k) * kPanel, 0, 2);
        read_float8_step(codes[p] + (run + k) * kPanel, [&](int i, int v, Vec columns) __attribute__((always_inline)) {
          UNROLL for (int r = 0; r < kRows; r++) add_product(sums[r][p * kPanelVectors + v], columns, x[r * kRun + k + i]);
        });
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; r++)
    UNROLL for (int v = 0; v < kCount * kPanelVectors; v++) store(out + r * kCount * kPanel + v * kLanes, sums[r][v]);
}

// The bare codes as a panel of F, which holds them exactly.
template <class F>
void widen_float8(const char* codes, long depth, Stored<F>* to) {
  for (long k = 0; k < depth; k += 4, codes += kStepBytes, to += 4 * kPanel) {
    __builtin_prefetch(codes + 2048, 0, 2);
    Vec values[kPanelVectors][4];
    read_float8_step(codes, [&](int i, int v, Vec columns) __attribute__((always_inline)) { values[v][i] = columns; });
    UNROLL for (int v = 0; v < kPanelVectors; v++) write_depths<F>(to, v, values[v]);
  }
}
