// The bfloat16 matmul of linear layers on AMX, which multiplies 16 rows by a panel, a run deep, in one instruction.
//
// A run of tile.h's operand, and a run of a panel, are each a tile register as they lie. The instruction sums a run in
// an order of its own, so even a lone row comes here, and has the same bits as in a batch.
#pragma once

#include "tile.h"

#if defined(ISA_AMX)

constexpr int kRegisterRows = 16, kRegisterRowBytes = 64, kAmxRows = 2 * kRegisterRows;

// GCC's intrinsics do not tell the compiler what memory they read.
INLINE void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Gives this thread's registers their sizes while it lives, for PyTorch sets others on the same threads. Registers 0 to
// 3 hold sums, 4 and 5 hold `rows` rows of `depth_bytes`, and 6 and 7 hold as much of a panel.
struct TileRegisters {
  explicit TileRegisters(int rows = kRegisterRows, int depth_bytes = kRegisterRowBytes) {
    alignas(64) uint8_t config[64] = {1};  // the palette; then each register's bytes in a row, and its rows
    for (int i = 0; i < 8; i++) config[16 + 2 * i] = i / 2 == 2 ? depth_bytes : kRegisterRowBytes, config[48 + i] = i < 6 ? rows : depth_bytes / 4;
    expose(config);
    _tile_loadconfig(config);
    expose(config);
  }
  ~TileRegisters() { _tile_release(); }
  TileRegisters(const TileRegisters&) = delete;
};

// out[row] = x[row] . the panels. Rows are read up to a multiple of 16, and the extra ones' sums are dropped.
inline __attribute__((noinline)) void amx_tile(
    int rows, const uint16_t* x, long depth, WholePanels<BFloat16> panels, const Lookahead& lookahead, float* out) {
  Lookahead ahead = lookahead;
  const bool is_tall = rows > kRegisterRows;
  auto add_run = [&](const uint16_t* first, const uint16_t* second) __attribute__((always_inline)) {
    _tile_loadd(4, x, kRegisterRowBytes);
    _tile_loadd(6, first, kRegisterRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, second, kRegisterRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (!is_tall) return;
    _tile_loadd(5, x + kRegisterRows * kRun, kRegisterRowBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  };
  expose(x);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  long k = 0;
  for (; k + kRun <= depth; k += kRun, x += rows * kRun) {
    UNROLL for (int which = 0; which < 2; which++) ahead.steps(which, kRun / 2, true);
    add_run(panels(0, k), panels(1, k));
  }
  if (k < depth) {
    // What follows a panel may be NaN, or unmapped.
    alignas(64) uint16_t ends[2][kRun * kPanel] = {};
    for (int which = 0; which < 2; which++) std::copy_n(panels(which, k), (depth - k) * kPanel, ends[which]);
    expose(ends);
    add_run(ends[0], ends[1]);
    expose(ends);
  }
  alignas(64) float spare[kAmxRows * 2 * kPanel];
  float* const to = rows % kRegisterRows ? spare : out;
  constexpr long kStride = 2 * kPanel * sizeof(float);
  _tile_stored(0, to, kStride);
  _tile_stored(1, to + kPanel, kStride);
  if (is_tall) {
    _tile_stored(2, to + kRegisterRows * 2 * kPanel, kStride);
    _tile_stored(3, to + kRegisterRows * 2 * kPanel + kPanel, kStride);
  }
  if (to != out) std::copy_n(to, rows * 2 * kPanel, out);
}

#endif
