// `ops.lora`. A task takes a few rows of one adapter through both factors of one projection, so no barrier parts them.
// Each sum has one order, whatever rows share its task.
#include <type_traits>

#include "formats.h"
#include "team.h"

namespace {

constexpr int kMostRows = 6;  // with two vectors of sums each
constexpr long kStep = 2 * kLanes;

struct LoraArguments {
  const int32_t* num_rows;
  Matrix out, y, x;  // `out` may be `y`
  const int32_t* slots;
  const char *a, *b;
  const int32_t* ranks;
  const int64_t* edges;  // where each projection's outputs begin, and the last one's end
  int64_t num_slots, num_parts, max_rank, depth;
  int64_t format, float32_out, first_id;  // -1: `x` has activations
};

struct Tile {
  int32_t slot, first, count;  // of the rows, in the order of their slots
};

// Two vectors of neighbouring values. If they are `kPaired`, one has the even ones and one the odd, which for bfloat16
// takes no shuffles.
struct Two {
  Vec first, second;
};

template <class F, bool kPaired>
INLINE Two read_two(const Stored<F>* from, long count) {
  if constexpr (kPaired) {
    Bits pairs = {};
    std::memcpy(&pairs, from, count * sizeof *from);
    return {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
  }
  return {read_some<F>(from, count), read_some<F>(from + kLanes, count - kLanes)};
}

template <class F, bool kPaired>
INLINE void write_two(Stored<F>* to, long count, Vec first, Vec second) {
  if constexpr (kPaired) {
    const Bits pairs = (Bits)F::round(first) >> 16 | (Bits)F::round(second);
    std::memcpy(to, &pairs, count * sizeof *to);
  } else {
    write_some<F>(to, count, first), write_some<F>(to + kLanes, count - kLanes, second);
  }
}

// low[k][row] = x[row] . a[k]. Meanwhile `ahead`, whose rows are `ahead_stride` apart, comes into the cache.
template <class F, int kRows>
INLINE void shrink(const Two* x, const Stored<F>* a, long depth, long rank, float* low, const char* ahead, long ahead_bytes, long ahead_stride) {
  constexpr bool kPaired = std::is_same_v<F, BFloat16>;
  const long step = ceil_div(ahead_bytes, ceil_div(depth, kStep));
  for (long k = 0; k < rank; k += 2, ahead += 2 * ahead_stride) {
    const Stored<F>*one = a + k * depth, *other = a + std::min(k + 1, rank - 1) * depth;
    const Two* values = x;
    Vec sums[kRows][2];
    UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = Vec{};
    auto add = [&](long i, long count) {
      const Two left = read_two<F, kPaired>(one + i, count);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = multiply_add(left.first, values[r].first, sums[r][0]);
      const Two right = read_two<F, kPaired>(other + i, count);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][1] = multiply_add(right.first, opaque(values)[r].first, sums[r][1]);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = multiply_add(left.second, values[r].second, sums[r][0]);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][1] = multiply_add(right.second, opaque(values)[r].second, sums[r][1]);
      values += kRows;
    };
    long i = 0;
    for (const char* line = ahead; i + kStep <= depth; i += kStep, line += step) {
      __builtin_prefetch(line, 0, 2), __builtin_prefetch(line + ahead_stride, 0, 2);
      add(i, kStep);
    }
    if (i < depth) add(i, depth - i);
    UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < 2; v++) low[(k + v) * kMostRows + r] = lane_sum(sums[r][v]);
  }
}

// `count` columns, which are kStep at most.
template <class F, class Out, int kRows>
INLINE void expand(const Stored<Out>* const* y, Stored<Out>* const* out, const float* low, const Stored<F>* b, long stride, long rank,
                   long column, long count) {
  constexpr bool kPaired = std::is_same_v<Out, BFloat16>;
  Vec sums[kRows][2];
  UNROLL for (int r = 0; r < kRows; r++) {
    const Two own = read_two<Out, kPaired>(y[r] + column, count);
    sums[r][0] = own.first, sums[r][1] = own.second;
  }
  for (b += column; rank--; b += stride, low += kMostRows) {
    const Two up = read_two<F, kPaired>(b, count);
    UNROLL for (int r = 0; r < kRows; r++) {
      const Vec value = splat(low[r]);
      add_product(sums[r][0], up.first, value), add_product(sums[r][1], up.second, value);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) write_two<Out, kPaired>(out[r] + column, count, sums[r][0], sums[r][1]);
}

// `next` is the first factor of the task that follows.
template <class F, class Out, int kRows = kMostRows>
__attribute__((noinline, flatten)) void run_tile(const LoraArguments& a, Tile tile, long part, const int32_t* rows, Two* x, const char* next) {
  if constexpr (kRows > 1) {
    if (tile.count < kRows) return run_tile<F, Out, kRows - 1>(a, tile, part, rows, x, next);
  }
  const long rank = a.ranks[tile.slot * a.num_parts + part], depth = a.depth, size = sizeof(Stored<F>);
  const long first = a.edges[part], end = a.edges[part + 1], width = a.edges[a.num_parts];
  const auto* down = reinterpret_cast<const Stored<F>*>(a.a) + (tile.slot * a.num_parts + part) * a.max_rank * depth;
  const auto* up = reinterpret_cast<const Stored<F>*>(a.b) + tile.slot * a.max_rank * width;
  auto* low = reinterpret_cast<float*>(x + (a.first_id < 0 ? kMostRows * ceil_div(depth, kStep) : 0));
  const Stored<Out>* y[kRows];
  Stored<Out>* out[kRows];
  for (int r = 0; r < kRows; r++) {
    y[r] = a.y.row<Out>(rows[r]), out[r] = a.out.row<Out>(rows[r]);
    const Stored<F>* from = a.x.row<F>(rows[r]);
    if (a.first_id < 0) {
      constexpr bool kPaired = std::is_same_v<F, BFloat16>;
      const long whole = depth / kStep;
      for (long i = 0; i < whole; i++) x[i * kRows + r] = read_two<F, kPaired>(from + i * kStep, kStep);
      if (depth % kStep) x[whole * kRows + r] = read_two<F, kPaired>(from + whole * kStep, depth % kStep);
      continue;
    }
    const long id = load<int32_t>(from) - a.first_id;
    for (long k = 0; k < rank; k++) low[k * kMostRows + r] = 0 <= id && id < depth ? read_some<F>(down + k * depth + id, 1)[0] : 0;
  }
  if (a.first_id < 0) shrink<F, kRows>(x, down, depth, rank, low, reinterpret_cast<const char*>(up + first), (end - first) * size, width * size);
  for (long i = 0; i < rank * kMostRows; i += kLanes) store(low + i, F::round(load<Vec>(low + i)));
  const long share = next ? ceil_div(rank * depth * size, ceil_div(end - first, kStep)) : 0;
  long column = first;
  for (; column + kStep <= end; column += kStep, next += share) {
    for (long byte = 0; byte < share; byte += 64) __builtin_prefetch(next + byte, 0, 2);
    expand<F, Out, kRows>(y, out, low, up, width, rank, column, kStep);
  }
  for (int r = 0; r < kRows && column < end; r++) expand<F, Out, 1>(y + r, out + r, low + r, up, width, rank, column, end - column);
}

template <class F, class Out>
void run_lora(const LoraArguments& a, Worker& worker) {
  const long num_rows = *a.num_rows, inputs = a.first_id < 0 ? round_up(a.depth, kStep) : 0;
  const long num_floats = kMostRows * (inputs + a.max_rank + 1) + kLanes;
  auto* x = reinterpret_cast<float*>(worker.scratch(4 * (num_floats + a.num_slots + 2 + 4 * num_rows)));
  auto *ends = reinterpret_cast<int32_t*>(x + num_floats), *rows = ends + a.num_slots + 2;
  auto* tiles = reinterpret_cast<Tile*>(rows + num_rows);
  // Each thread sorts the rows by slot for itself. Those without an adapter come first.
  std::fill_n(ends, a.num_slots + 2, 0);
  for (long row = 0; row < num_rows; row++) ends[a.slots[row] + 2]++;
  for (long slot = 0; slot <= a.num_slots; slot++) ends[slot + 1] += ends[slot];
  for (long row = 0; row < num_rows; row++) rows[ends[a.slots[row] + 1]++] = row;
  long num_tiles = 0;
  for (int32_t slot = -1, first = 0; slot < a.num_slots; slot++) {
    for (long left = ceil_div(ends[slot + 1] - first, kMostRows); left; left--) {
      tiles[num_tiles] = {slot, first, int32_t((ends[slot + 1] - first) / left)};
      first += tiles[num_tiles++].count;
    }
  }

  const long num_tasks = num_tiles * a.num_parts, row_bytes = a.depth * sizeof(Stored<F>);
  worker.for_each(num_tasks, [&](long task) {
    const Tile tile = tiles[task / a.num_parts];
    const long part = task % a.num_parts, first = a.edges[part], count = a.edges[part + 1] - first;
    if (tile.slot >= 0 && a.ranks[tile.slot * a.num_parts + part]) {
      const long following = task + 1 < num_tasks && a.first_id < 0 ? tiles[(task + 1) / a.num_parts].slot : -1;
      const long index = following * a.num_parts + (task + 1) % a.num_parts;
      const char* next = following >= 0 && a.ranks[index] ? a.a + index * a.max_rank * row_bytes : nullptr;
      return run_tile<F, Out>(a, tile, part, rows + tile.first, reinterpret_cast<Two*>(x), next);
    }
    for (long r = tile.first; r < tile.first + tile.count && a.out.data != a.y.data; r++)
      std::copy_n(a.y.row<Out>(rows[r]) + first, count, a.out.row<Out>(rows[r]) + first);
  });
}

}  // namespace

EXPORT void lora(const LoraArguments& a, Worker& worker) {
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    a.float32_out ? run_lora<F, Float32>(a, worker) : run_lora<F, F>(a, worker);
  });
}
