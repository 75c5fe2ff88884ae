// The one matmul, which serves linear layers and both halves of attention.
//
// A panel is 16 columns of the right-hand matrix, stored as [depth / kPack][16][kPack]. A tile multiplies up to
// kTileRows rows by two panels, or one row by four. Every output is one running sum from depth 0 upwards, so its value
// does not depend on how many rows share the tile, or on which thread computes it.
#pragma once

#include <type_traits>

#include "formats.h"

constexpr int kPanel = 16;
constexpr int kRun = 32;  // a tile's rows are interleaved in runs of this many values

template <class F>
using Operand = Stored<typename F::Operand>;

// Where value `k` of `row` lies in the left-hand operand of a tile with `rows` rows.
INLINE long operand_index(int rows, int row, size_t k) { return k / kRun * (rows * kRun) + row * kRun + k % kRun; }

template <class F>
INLINE long panel_index(size_t k, int column, int columns = kPanel) {
  return k / F::kPack * (columns * F::kPack) + column * F::kPack + k % F::kPack;
}

// Splits `total` rows into `parts` that differ by at most one row.
INLINE long part_start(long total, long parts, long part) { return total * part / parts; }

INLINE void fetch(const void* from, long bytes) {
  for (long byte = 0; byte < bytes; byte += 64) __builtin_prefetch(static_cast<const char*>(from) + byte, 0, 2);
}

// Asks for memory that a later tile will read, a little with each step of this one.
struct Lookahead {
  const char* next[4];
  long bytes_per_step;
  bool opens_pages = false;  // the memory beyond is wanted too, and the processor is helped to reach it

  // `is_hungry`: the tile has so few rows that it waits for memory.
  INLINE void steps(int which, int count, bool is_hungry) {
    const char* from = next[which];
    next[which] += count * bytes_per_step;
    __builtin_prefetch(from, 0, 2);
    for (long byte = 64; count > 1 && byte < count * bytes_per_step; byte += 64) __builtin_prefetch(from + byte, 0, 2);
    if (!is_hungry || !opens_pages) return;
    // The processor's own prefetcher keeps more lines in flight than these requests can, but it stops at the end of
    // each 4 KiB page. Asking slowly for the first quarter of the next page starts it there early.
    for (int step = 0; step < count; step += 4) {
      const uintptr_t later = reinterpret_cast<uintptr_t>(from) + step * 64 + 4096;
      __builtin_prefetch(reinterpret_cast<const char*>((later & ~uintptr_t{4095}) + (later & 4095) / 4), 0, 2);
    }
  }
};

const Bits kUpperHalves = Bits{} + 0xffff0000;

template <class F, int kRows, int kVectors>
INLINE void accumulate(Vec (&sums)[kRows][kVectors], const Operand<F>* x, const Stored<F>* const (&w)[kVectors]) {
  [[maybe_unused]] Bits pairs[kVectors];
  constexpr bool kHoldsPairs = kTileRows == 12;  // as with 32 registers
  if constexpr (F::kPack == 2 && kHoldsPairs) {
    UNROLL for (int v = 0; v < kVectors; v++) pairs[v] = load<Bits>(w[v]);
  }
#if defined(HAS_BFLOAT16_PRODUCTS)
  if constexpr (std::is_same_v<F, BFloat16>) {
    UNROLL for (int r = 0; r < kRows; r++) {
      Bits value = Bits{} + load<uint32_t>(x + r * kRun);
      UNROLL for (int v = 0; v < kVectors; v++) pin(sums[r][v] = dot_pairs(pairs[v], value, sums[r][v]));
    }
  } else
#endif
  {
    UNROLL for (int k = 0; k < F::kPack; k++) {
      Vec columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        if constexpr (F::kPack == 1) columns[v] = F::read(w[v]);
        else if constexpr (kHoldsPairs) columns[v] = (Vec)(k == 0 ? pairs[v] << 16 : pairs[v] & 0xffff0000);
        // AVX2 has no register to spare, for the pair or for a mask.
        else if (k == 0) columns[v] = (Vec)(load<Bits>(opaque(w[v])) << 16);
        else columns[v] = (Vec)(load<Bits>(w[v]) & *opaque(&kUpperHalves));
      }
      UNROLL for (int r = 0; r < kRows; r++) {
        const float value = x[r * kRun + k];
        UNROLL for (int v = 0; v < kVectors; v++) add_product(sums[r][v], columns[v], value);
      }
    }
  }
}

// out[row] = x[row] . the panels. `panels(which, k)` points at depth `k` of a panel, from where `span`
// more depths are contiguous; `span` divides kRun.
template <class F, int kRows, class Panels>
__attribute__((noinline)) void tile_of(
    const Operand<F>* x, long depth, Panels panels, int span, const Lookahead& lookahead, float* out, long out_stride) {
  Lookahead ahead = lookahead;
  constexpr int kPerPanel = kPanel / kLanes, kCount = Panels::kCount;
  // With few rows, more columns at once keep enough independent sums in flight.
#if defined(ISA_NEON)
  constexpr int kVectors = kRows <= 2 ? 8 : kRows <= 5 ? 4 : 2;
#else
  constexpr int kVectors = kRows <= 2 ? std::min(kCount * kPerPanel, 2 * kCount) : 2;
#endif
  UNROLL for (int first = 0; first < kCount * kPerPanel; first += kVectors) {
    Vec sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Vec{};
    for (long k = 0; k < depth; k += span) {
      const Stored<F>* from[kCount];
      UNROLL for (int which = 0; which < kCount; which++) from[which] = panels(which, k);
      const Operand<F>* values = x + operand_index(kRows, 0, k);
      for (const Operand<F>* end = values + std::min<long>(span, depth - k); values < end; values += F::kPack) {
        const Stored<F>* w[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) {
          int which = (first + v) / kPerPanel, column = (first + v) % kPerPanel * kLanes;
          w[v] = from[which] + column * F::kPack;
          if (column == 0) ahead.steps(which, 1, kRows <= 2 * kTileRows / 3);
        }
        accumulate<F>(sums, values, w);
        UNROLL for (int which = 0; which < kCount; which++) from[which] += kPanel * F::kPack;
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) store(out + r * out_stride + (first + v) * kLanes, sums[r][v]);
    }
  }
}

#if defined(ISA_NEON_BF16)
#include "neon_tile.h"
#endif

template <class F, int kRows = kTileRows, class... Arguments>
INLINE void tile(int rows, const Arguments&... arguments) {
#if defined(ISA_NEON_BF16)
  if constexpr (std::is_same_v<F, BFloat16> && kRows >= kLeastPairedRows)
    return rows == kRows ? paired_tile_of<kRows>(arguments...) : tile<F, kRows - 1>(rows, arguments...);
  else
#endif
  if (rows == kRows) tile_of<F, kRows>(arguments...);
  else if constexpr (kRows > 1) tile<F, kRows - 1>(rows, arguments...);
}

// Panels that are each in one piece.
template <class F, int kPanels = 2>
struct WholePanels {
  static constexpr int kCount = kPanels;
  const Stored<F>* start[kCount];
  INLINE const Stored<F>* operator()(int which, long k) const { return start[which] + k * kPanel; }
};
