// The matmul in fixed point. Each group is summed exactly, scaled, and added to a float32 total in order, so an
// output does not depend on its neighbours.
//
// A tile's operand is its codes, interleaved as in tile.h, then its units, as [group][row], and last its FixedRows.
#pragma once

#include "fixed_bound.h"

#if defined(HAS_FIXED_POINT)

struct FixedRow {
  RowReader<BFloat16> read;
  float bulk;
  int32_t least_logs;
};

INLINE long fixed_row_bytes(long depth) {
  return depth * sizeof(int16_t) + round_up(ceil_div(depth, kFixedGroup) * sizeof(float) + sizeof(FixedRow), 64);
}

// Writes the codes and units of row `r` of an operand of `rows` rows. `balance` multiplies each input.
INLINE FixedRow prepare_fixed(const RowReader<BFloat16>& read, long width, const float* balance, int rows, int r, char* tile) {
  const long depth = round_up(width, kRun);
  int16_t *const first_code = reinterpret_cast<int16_t*>(tile) + r * kRun, *codes = first_code;
  float *const first_unit = reinterpret_cast<float*>(tile + rows * depth * sizeof *codes) + r, *unit = first_unit;
  RowNoise noise(width);
  for (long start = 0; start < depth; start += kFixedGroup, unit += rows) {
    const int count = std::min<long>(kFixedGroup, depth - start);
    alignas(64) float values[kFixedGroup];
    Vec squares[2] = {}, drifts[2] = {};
    auto read_run = [&](int k, const RowReader<BFloat16>& run) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < kRun; i += kLanes) {
        const Vec v = run(i) * load<Vec>(balance + start + k + i);
        store(values + k + i, v);
        squares[i / kLanes % 2] = multiply_add(v, v, squares[i / kLanes % 2]);
      }
    };
    int k = 0;
    for (; k < count && start + k + kRun <= width; k += kRun) read_run(k, read.part(start + k, kRun));
    if (k < count) read_run(k, read.part(start + k, width - start - k));
    const float square = lane_sum(squares[0] + squares[1]);
    const Vec inverse = splat(1 / (*unit = unit_for(square)));
    for (k = 0; k < count; k += kRun, codes += rows * kRun) {
      UNROLL for (int i = 0; i < kRun; i += 2 * kLanes) {
        Vec counts[2];
        UNROLL for (int half = 0; half < 2; half++) {
          const Vec v = load<Vec>(values + k + i + half * kLanes);
          counts[half] = count_units(v, inverse);
          drifts[half] += multiply_add(v, inverse, kRounder - counts[half]);
        }
        store(codes + i, low_halves((Bits)counts[0], (Bits)counts[1]));
      }
    }
    noise.add_group(std::min<long>(count, width - start), *unit, square, lane_sum(drifts[0] + drifts[1]));
  }
  const float size = noise.clear_size();
  return {read, bulk_of(first_code, first_unit, rows, width, size), least_logs(width, size)};
}

// out[row] = x[row] . the panels.
template <int kRows, int kCount>
__attribute__((noinline)) void fixed_tile_of(
    const char* x, const Weight& weight, const long (&panels)[kCount], const Lookahead& lookahead, float* out) {
  Lookahead ahead = lookahead;
  constexpr int kPerPanel = kPanel / kLanes, kSteps = kRows <= kTileRows / 2 ? 1 : kRows == kTileRows && kLanes == 8 ? 16 : 4;
  constexpr int kVectors = kRows <= 2 ? std::min(kCount * kPerPanel, 2 * kCount) : 2;
  const long depth = round_up(weight.in_features, kRun);
  UNROLL for (int i = 0; i < kCount; i++) __builtin_prefetch(weight.units() + (panels[i] + 1) * kPanel, 0, 2);
  UNROLL for (int first = 0; first < kCount * kPerPanel; first += kVectors) {
    const char* w[kVectors];
    const float* column_units[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) {
      const long panel = panels[(first + v) / kPerPanel], column = (first + v) % kPerPanel * kLanes;
      w[v] = weight.data + panel * depth / 2 * kStepBytes + 4 * column;
      column_units[v] = weight.units() + panel * kPanel + column;
    }
    const int16_t* codes = reinterpret_cast<const int16_t*>(x);
    const float* units = reinterpret_cast<const float*>(codes + kRows * depth);
    for (long start = 0; start < depth; start += kFixedGroup, units += kRows) {
      Ints sums[kRows][kVectors];
      UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = Ints{};
      for (const int16_t* last = codes + kRows * std::min<long>(kFixedGroup, depth - start); codes < last; codes += (kRows - 1) * kRun) {
        for (const int16_t* end = codes + kRun; codes < end; codes += 2 * kSteps) {
          UNROLL for (int v = 0; v < kVectors; v++)
            if ((first + v) % kPerPanel == 0) ahead.steps((first + v) / kPerPanel, kSteps, kRows <= 2 * kTileRows / 3);
          UNROLL for (int step = 0; step < kSteps; step++) {
            Bits columns[kVectors];
            UNROLL for (int v = 0; v < kVectors; v++) columns[v] = load<Bits>(w[v] + step * kStepBytes);
            UNROLL for (int r = 0; r < kRows; r++) {
              const Bits pair = Bits{} + load<uint32_t>(codes + r * kRun + 2 * step);
              UNROLL for (int v = 0; v < kVectors; v++) add_pairs(sums[r][v], columns[v], pair);
            }
          }
          UNROLL for (int v = 0; v < kVectors; v++) w[v] += kSteps * kStepBytes;
        }
      }
      auto each = [&, totals = opaque(out) + first * kLanes](auto total) __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < kRows; r++) {
          UNROLL for (int v = 0; v < kVectors; v++) {
            float* place = totals + r * kCount * kPanel + v * kLanes;
            store(place, total(to_floats(sums[r][v]), splat(units[r]), place));
          }
        }
      };
      if (start == 0) each([](Vec sum, Vec unit, const float*) { return sum * unit; });
      else each([](Vec sum, Vec unit, const float* place) { return multiply_add(sum, unit, load<Vec>(place)); });
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Vec unit = load<Vec>(column_units[v]);
      UNROLL for (int r = 0; r < kRows; r++) *(Vec*)(out + r * kCount * kPanel + (first + v) * kLanes) *= unit;
    }
  }
}

template <int kRows, int kCount>
INLINE void fixed_tile(int rows, const char* x, const Weight& w, const long (&panels)[kCount], const Lookahead& ahead, float* out) {
  if (rows == kRows) fixed_tile_of<kRows>(x, w, panels, ahead, out);
  else if constexpr (kRows > 1) fixed_tile<kRows - 1>(rows, x, w, panels, ahead, out);
}

#endif
