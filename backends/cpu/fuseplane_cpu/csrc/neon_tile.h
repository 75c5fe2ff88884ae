// A part of tile.h: the bfloat16 tile on Arm's matrix instruction, which multiplies two rows by two columns, four deep.
//
// It gives the bits of `tile_of`, which takes the tiles that have too few rows to repay pairing up the columns.
#pragma once

constexpr int kLeastPairedRows = 4;

// One step of four depths, or at the end of two. sums[pair of rows][pair of columns], for eight columns.
template <int kRows, bool kIsWhole>
INLINE void accumulate_paired(Vec (&sums)[(kRows + 1) / 2][4], const uint16_t* x, const uint16_t* w) {
  Bits columns[4];
  UNROLL for (int v = 0; v < 2; v++) {
    Bits &near = columns[2 * v], &far = columns[2 * v + 1];
    near = load<Bits>(w + 2 * v * kLanes), far = kIsWhole ? load<Bits>(w + 2 * (kPanel + v * kLanes)) : Bits{};
    pair_columns(near, far);
    pin(near), pin(far);
  }
  UNROLL for (int r = 0; r < kRows; r += 2) {
    using Depths = std::conditional_t<kIsWhole, uint64_t, uint32_t>;
    const Bits rows = pair_rows(load<Depths>(x + r * kRun), r + 1 < kRows ? load<Depths>(x + (r + 1) * kRun) : 0);
    UNROLL for (int c = 0; c < 4; c++) add_matrix_product(sums[r / 2][c], rows, columns[c]);
  }
}

template <int kRows, class Panels>
__attribute__((noinline)) void paired_tile_of(
    const uint16_t* x, long depth, Panels panels, int span, const Lookahead& lookahead, float* out, long out_stride) {
  Lookahead ahead = lookahead;
  UNROLL for (int first = 0; first < Panels::kCount * kPanel; first += 8) {
    Vec sums[(kRows + 1) / 2][4];
    UNROLL for (int r = 0; r < kRows; r += 2) UNROLL for (int c = 0; c < 4; c++) sums[r / 2][c] = Vec{};
    for (long k = 0; k < depth; k += span) {
      const uint16_t *w = panels(first / kPanel, k) + first % kPanel * 2, *values = x + operand_index(kRows, 0, k);
      long left = std::min<long>(span, depth - k);
      for (; left > 2; left -= 4, values += 4, w += 4 * kPanel) {
        if (first % kPanel == 0) UNROLL for (int step = 0; step < 2; step++) ahead.steps(first / kPanel, 1, false);
        accumulate_paired<kRows, true>(sums, values, w);
      }
      if (left > 0) accumulate_paired<kRows, false>(sums, values, w);
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < 2; v++)
        store(out + r * out_stride + first + v * kLanes, unpaired_row(r % 2, sums[r / 2][2 * v], sums[r / 2][2 * v + 1]));
    }
  }
}
