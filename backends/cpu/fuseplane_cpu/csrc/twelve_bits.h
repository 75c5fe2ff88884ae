// bfloat16 weights in 12 bits, without loss. A weight keeps its low byte. Its high byte, the sign and most of the exponent,
// is nearly always one of the 16 in the weight's table, and so takes 4 bits. The few others are listed as exceptions.
//
// Four steps of a dense panel become three: the low bytes of the first two, those of the last two, and then the codes, in
// the low and the high nibbles. Within 16 bytes, the first 8 belong to the earlier step.
//
// `supers` has the exceptions, panel after panel, and `groups` the index of each panel's first.
#pragma once

#include <utility>

#include "weight.h"

constexpr int kStepValues = kStepBytes / 2, kPackedDepths = 8, kPackedValues = kPackedDepths * kPanel, kPackedBytes = 3 * kStepBytes;
constexpr uint32_t kNoException = ~0u;  // ends a panel's list. The others are (place in the dense panel) << 8 | high byte

INLINE const uint32_t* exceptions_of(const Weight& w, long index) {
  return reinterpret_cast<const uint32_t*>(w.supers.data) + load<int32_t>(w.groups.data + 4 * index);
}

template <int kStep, size_t... kByte>
INLINE Bits join_bytes(Bytes low, Bytes high, std::index_sequence<kByte...>) {
  return (Bits)__builtin_shufflevector(low, high, (kByte / 16 * 16 + kStep * 8 + kByte % 16 / 2 + kByte % 2 * sizeof(Bytes))...);
}

// One of four steps, for a vector's columns. An exception has the wrong high byte.
INLINE Bits unpack_step(const char* from, Bits table, int step) {
  constexpr std::make_index_sequence<sizeof(Bytes)> kBytes;
  const Bits codes = load<Bits>(from + 2 * kStepBytes) >> step / 2 * 4 & 15 * kEachByte;
  const Bytes low = load<Bytes>(from + step / 2 * kStepBytes), high = (Bytes)look_up(table, codes);
  return step % 2 ? join_bytes<1>(low, high, kBytes) : join_bytes<0>(low, high, kBytes);
}

// Writes the dense panel's depths from `start` to `end`, and moves past their exceptions.
INLINE void unpack_depths(const char* panel, Bits table, const uint32_t*& exception, long start, long end, uint16_t* to) {
  const char* from = panel + start / kPackedDepths * kPackedBytes;
  for (uint16_t* block = to; block < to + (end - start) * kPanel; block += kPackedValues, from += kPackedBytes) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      Bits steps[4];
      UNROLL for (int step = 0; step < 4; step++) steps[step] = unpack_step(from + v * sizeof(Bits), table, step);
      UNROLL for (int step = 0; step < 4; step++) store(block + step * kStepValues + 2 * v * kLanes, steps[step]);
    }
  }
  for (; *exception >> 8 < end * kPanel; exception++) reinterpret_cast<uint8_t*>(to)[2 * ((*exception >> 8) - start * kPanel) + 1] = *exception;
}

// As `tile_of`, with the same sums in the same order, for rows so few that they wait for memory.
template <int kRows, int kCount>
__attribute__((noinline)) void twelve_bit_tile_of(
    const Operand<BFloat16>* x, const Weight& w, const long (&panels)[kCount], const Lookahead& ahead, float* out) {
  const Bits table = w.repeated_table();
  const char* codes[kCount];
  const uint32_t* exceptions[kCount];
  for (int p = 0; p < kCount; p++) codes[p] = w.panel<BFloat16>(panels[p]), exceptions[p] = exceptions_of(w, panels[p]);
  const long depth = w.depth<BFloat16>(), lead = ahead.next[0] - codes[0];
  Vec sums[kRows][kCount * kPanelVectors] = {};
  auto add = [&](int vector, const Operand<BFloat16>* values, Bits pairs) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < kRows; r++) {
#if defined(HAS_BFLOAT16_PRODUCTS)
      sums[r][vector] = dot_pairs(pairs, Bits{} + load<uint32_t>(values + r * kRun), sums[r][vector]);
#else
      add_product(sums[r][vector], (Vec)(pairs << 16), values[r * kRun]);
      add_product(sums[r][vector], (Vec)(pairs & 0xffff0000), values[r * kRun + 1]);
#endif
    }
  };
  for (long k = 0, byte = 0, next_exception = 0; k < depth; k += kPackedDepths, byte += kPackedBytes) {
    const Operand<BFloat16>* values = x + operand_index(kRows, 0, k);
    UNROLL for (int p = 0; p < kCount; p++)
      UNROLL for (int line = 0; line < kPackedBytes; line += 64) __builtin_prefetch(codes[p] + byte + lead + line, 0, 2);
    // The vectors take turns, so that no sum waits for the one before.
    auto add_steps = [&](auto pairs_of) __attribute__((always_inline)) {
      UNROLL for (int half = 0; half < 4; half += 2)
        UNROLL for (int v = 0; v < kCount * kPanelVectors; v++)
          UNROLL for (int step = half; step < half + 2; step++) add(v, values + 2 * step, pairs_of(v / kPanelVectors, v % kPanelVectors, step));
    };
    if (__builtin_expect(next_exception >= k + kPackedDepths, 1)) {
      add_steps([&](int p, int v, int step) __attribute__((always_inline)) { return unpack_step(codes[p] + byte + v * sizeof(Bits), table, step); });
      continue;
    }
    alignas(64) uint16_t exact[kCount][kPackedValues];
    next_exception = depth;
    UNROLL for (int p = 0; p < kCount; p++) {
      unpack_depths(codes[p], table, exceptions[p], k, k + kPackedDepths, exact[p]);
      __builtin_prefetch(exceptions[p] + 32, 0, 2);
      next_exception = std::min<long>(next_exception, (*exceptions[p] >> 8) / kPanel);
    }
    add_steps([&](int p, int v, int step) __attribute__((always_inline)) { return load<Bits>(exact[p] + step * kStepValues + 2 * v * kLanes); });
  }
  UNROLL for (int r = 0; r < kRows; r++)
    UNROLL for (int v = 0; v < kCount * kPanelVectors; v++) store(out + r * kCount * kPanel + v * kLanes, sums[r][v]);
}
