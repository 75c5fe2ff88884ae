// `ops.lora`. A task takes a few rows of one adapter through both factors of one projection, so no barrier parts them.
// Each sum has one order, whatever rows share its task.
#include "formats.h"
#include "team.h"

namespace {

constexpr int kMostRows = 6;  // with two vectors of sums each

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

// Asks for equal runs of memory, one line at each step. In decoding no adapter's weights are in the cache.
struct Prefetcher {
  const char* run = nullptr;
  long run_bytes = 0, stride = 0, runs_left = 0, offset = 0;

  INLINE void step() {
    if (!runs_left) return;
    __builtin_prefetch(run + offset, 0, 2);
    if ((offset += 64) >= run_bytes) run += stride, offset = 0, runs_left--;
  }
};

// low[row][k] = x[row] . a[k]. The rows of `x` are padded with zeros to whole vectors.
template <class F, int kRows>
INLINE void shrink(const float* x, const Stored<F>* a, long depth, long rank, float* low, Prefetcher ahead) {
  const long stride = round_up(depth, kLanes);
  for (long k = 0; k < rank; k += 2) {
    const Stored<F>* from[2] = {a + k * depth, a + std::min(k + 1, rank - 1) * depth};
    Vec sums[kRows][2] = {};
    auto add = [&](long i, Vec first, Vec second) {
      UNROLL for (int r = 0; r < kRows; r++) {
        const Vec values = load<Vec>(x + r * stride + i);
        add_product(sums[r][0], first, values), add_product(sums[r][1], second, values);
      }
    };
    long i = 0;
    for (; i + kLanes <= depth; i += kLanes) ahead.step(), add(i, F::read(from[0] + i), F::read(from[1] + i));
    if (i < depth) add(i, read_some<F>(from[0] + i, depth - i), read_some<F>(from[1] + i, depth - i));
    UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < 2; v++) low[(k + v) * kMostRows + r] = lane_sum(sums[r][v]);
  }
}

// `count` of a projection's columns, which fill two vectors at most.
template <class F, class Out, int kRows>
INLINE void expand(const LoraArguments& a, const int32_t* rows, const float* low, const Stored<F>* b, long rank,
                   long column, long count, Prefetcher& ahead) {
  Vec sums[kRows][2] = {};
  const long stride = a.edges[a.num_parts];
  for (b += column; rank--; b += stride, low += kMostRows) {
    if (rank & 1) ahead.step();
    const Vec first = read_some<F>(b, count), second = read_some<F>(b + kLanes, count - kLanes);
    UNROLL for (int r = 0; r < kRows; r++) {
      const Vec value = splat(low[r]);
      add_product(sums[r][0], first, value), add_product(sums[r][1], second, value);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < 2; v++) {
    const long place = column + v * kLanes, left = count - v * kLanes;
    const Vec sum = read_some<Out>(a.y.row<Out>(rows[r]) + place, left) + sums[r][v];
    write_some<Out>(a.out.row<Out>(rows[r]) + place, left, sum);
  }
}

template <class F, class Out, int kRows = kMostRows>
__attribute__((noinline, flatten)) void run_tile(const LoraArguments& a, Tile tile, long part, const int32_t* rows, float* x, Prefetcher next) {
  if constexpr (kRows > 1) {
    if (tile.count < kRows) return run_tile<F, Out, kRows - 1>(a, tile, part, rows, x, next);
  }
  const long rank = a.ranks[tile.slot * a.num_parts + part], stride = round_up(a.depth, kLanes);
  const long first = a.edges[part], end = a.edges[part + 1], width = a.edges[a.num_parts], size = sizeof(Stored<F>);
  const auto* down = reinterpret_cast<const Stored<F>*>(a.a) + (tile.slot * a.num_parts + part) * a.max_rank * a.depth;
  const auto* up = reinterpret_cast<const Stored<F>*>(a.b) + tile.slot * a.max_rank * width;
  float* low = x + (a.first_id < 0 ? kMostRows * stride : 0);
  for (int r = 0; r < kRows; r++) {
    if (a.first_id < 0) {
      for (long i = 0; i < stride; i += kLanes) store(x + r * stride + i, read_some<F>(a.x.row<F>(rows[r]) + i, a.depth - i));
      continue;
    }
    const long id = *reinterpret_cast<const int32_t*>(a.x.row<F>(rows[r])) - a.first_id;
    for (long k = 0; k < rank; k++) low[k * kMostRows + r] = 0 <= id && id < a.depth ? read_some<F>(down + k * a.depth + id, 1)[0] : 0;
  }
  if (a.first_id < 0) shrink<F, kRows>(x, down, a.depth, rank, low, {reinterpret_cast<const char*>(up + first), (end - first) * size, width * size, rank});
  for (long i = 0; i < rank * kMostRows; i += kLanes) store(low + i, F::round(load<Vec>(low + i)));
  long column = first;
  for (; column + 2 * kLanes <= end; column += 2 * kLanes) expand<F, Out, kRows>(a, rows, low, up, rank, column, 2 * kLanes, next);
  for (int r = 0; r < kRows && column < end; r++) expand<F, Out, 1>(a, rows + r, low + r, up, rank, column, end - column, next);
}

template <class F, class Out>
void run_lora(const LoraArguments& a, Worker& worker) {
  const long num_rows = *a.num_rows, inputs = a.first_id < 0 ? round_up(a.depth, kLanes) : 0;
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
      Prefetcher next;
      if (task + 1 < num_tasks && a.first_id < 0) {
        const long index = tiles[(task + 1) / a.num_parts].slot * a.num_parts + (task + 1) % a.num_parts;
        next = {a.a + index * a.max_rank * row_bytes, row_bytes, row_bytes, a.ranks[index]};
      }
      return run_tile<F, Out>(a, tile, part, rows + tile.first, x, next);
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
