// Linear layers, with RMSNorm folded in before, and SiLU-multiply or the residual after.
//
// A weight is an even number of panels, one after another. A task pairs a panel of the first half with its twin in
// the second half: a thread then reads two long streams, and a gate meets its up projection.
#include "team.h"
#include "tile.h"

namespace {

// A thread keeps one block of rows in its cache while the weights stream past.
constexpr long kBlockBytes = 256 << 10, kMinBlockTiles = 4, kMaxBlockTiles = 16;
constexpr long kLeadBytes = 2048;  // how far ahead a tile asks for weights that it alone will read

struct Weight {
  void* panels;
  int64_t in_features, out_features, format;

  template <class F>
  long depth() const {
    return round_up(in_features, F::kPack);
  }
  template <class F>
  Stored<F>* panel(long index) const {
    return static_cast<Stored<F>*>(panels) + index * depth<F>() * kPanel;
  }
  long num_pairs() const { return ceil_div(out_features, 2 * kPanel); }
};

struct LinearArguments {
  const int32_t* num_rows;
  Matrix x, out, residual;  // the residual's data may be null
  Weight weight;
  const float* bias;  // may be null; padded like the panels
  const void* norm_weight;  // may be null
  double eps;
  int64_t gated, float32_out;
};

template <class F>
void prepare_tile(const LinearArguments& a, long first_row, int rows, Operand<F>* to) {
  const long width = a.weight.in_features;
  const auto* norm = static_cast<const Stored<F>*>(a.norm_weight);
  for (int r = 0; r < rows; r++) {
    const Stored<F>* row = a.x.row<F>(first_row + r);
    float inverse = norm ? inverse_rms<F>(row, width, a.eps) : 0;
    for (long k = 0; k < width; k += kLanes) {
      Vec v = read_some<F>(row + k, width - k);
      if (norm) v = normalised<F>(v, inverse, read_some<F>(norm + k, width - k));
      F::Operand::write(to + operand_index(rows, r, k), v);
    }
  }
}

template <class F>
void finish_tile(const LinearArguments& a, long first_row, int rows, long pair, const float* sums) {
  const long half = a.weight.num_pairs() * kPanel, width = a.gated ? half : a.weight.out_features;
  for (int lane = 0; lane < (a.gated ? kPanel : 2 * kPanel); lane += kLanes) {
    const long column = pair * kPanel + lane % kPanel + lane / kPanel * half, count = width - column;
    const Vec bias = a.bias ? load<Vec>(a.bias + column) : Vec{};
    const Vec up_bias = a.bias && a.gated ? load<Vec>(a.bias + half + column) : Vec{};
    for (int r = 0; r < rows; r++) {
      const float* row = sums + r * 2 * kPanel + lane;
      Vec v = load<Vec>(row) + bias;
      if (a.gated) v = silu(F::round(v)) * F::round(load<Vec>(row + kPanel) + up_bias);
      if (a.residual.data) v = F::round(v) + read_some<F>(a.residual.row<F>(first_row + r) + column, count);
      if (a.float32_out) write_some<Float32>(a.out.row<Float32>(first_row + r) + column, count, v);
      else write_some<F>(a.out.row<F>(first_row + r) + column, count, v);
    }
  }
}

template <class F>
void run_linear(const LinearArguments& a, Worker& worker) {
  const long num_rows = *a.num_rows, depth = a.weight.depth<F>(), num_pairs = a.weight.num_pairs();
  const long row_size = round_up(depth, kRun), step_bytes = kPanel * F::kPack * sizeof(Stored<F>);
  const long block_tiles =
      std::clamp<long>(kBlockBytes / (row_size * sizeof(Operand<F>) * kTileRows), kMinBlockTiles, kMaxBlockTiles);
  const long num_tiles = ceil_div(num_rows, kTileRows), num_blocks = ceil_div(num_tiles, block_tiles);
  auto* operands = reinterpret_cast<Operand<F>*>(worker.scratch(block_tiles * kTileRows * row_size * sizeof(Operand<F>)));

  long prepared = -1;
  int starts[kMaxBlockTiles + 1], count = 0;  // the prepared block's tiles, by first row
  worker.for_each(num_blocks * num_pairs, [&](long task) {
    const long block = task / num_pairs, pair = task % num_pairs;
    auto operand = [&](int t) { return operands + (starts[t] - starts[0]) * row_size; };
    if (block != prepared) {
      const long first = part_start(num_tiles, num_blocks, block);
      count = part_start(num_tiles, num_blocks, block + 1) - first;
      for (int t = 0; t <= count; t++) starts[t] = part_start(num_rows, num_tiles, first + t);
      for (int t = 0; t < count; t++) prepare_tile<F>(a, starts[t], starts[t + 1] - starts[t], operand(t));
      prepared = block;
    }
    const WholePanels<F> panels{{a.weight.panel<F>(pair), a.weight.panel<F>(num_pairs + pair)}};
    const long panel_bytes = depth / F::kPack * step_bytes;
    for (int t = 0; t < count; t++) {
      // Several tiles share the work of fetching the next pair, so that memory is busy all through the arithmetic.
      const long lead = count == 1 ? kLeadBytes : panel_bytes + panel_bytes * t / count;
      const Lookahead ahead{{(const char*)panels.start[0] + lead, (const char*)panels.start[1] + lead},
                            ceil_div(step_bytes, count)};
      alignas(64) float sums[kTileRows * 2 * kPanel];
      const int rows = starts[t + 1] - starts[t];
      tile<F>(rows, operand(t), depth, panels, kRun, ahead, sums, 2 * kPanel);
      finish_tile<F>(a, starts[t], rows, pair, sums);
    }
  });
}

struct PackArguments {
  Matrix source;
  int64_t first_column, num_columns;
  Weight weight;  // zeroed
};

struct EmbeddingArguments {
  const int32_t* num_rows;
  const int32_t* ids;
  Matrix out;
  Weight weight;
};

// Copies between a row of values and one column of a panel, in whole packs where it can.
template <class F, bool kIntoPanel>
INLINE void copy_column(const Weight& weight, long column, Stored<F>* row) {
  Stored<F>* place = weight.panel<F>(column / kPanel) + column % kPanel * F::kPack;
  auto copy = [&](long k, size_t bytes) {
    kIntoPanel ? std::memcpy(place + k * kPanel, row + k, bytes) : std::memcpy(row + k, place + k * kPanel, bytes);
  };
  long k = 0;
  for (const long width = weight.in_features; k + F::kPack <= width; k += F::kPack) copy(k, F::kPack * sizeof *row);
  if (k < weight.in_features) copy(k, sizeof *row);
}

}  // namespace

EXPORT void linear(const LinearArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) { run_linear<decltype(format)>(a, worker); });
}

EXPORT void pack_linear(const PackArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    worker.for_each(ceil_div(a.num_columns, kPanel), [&](long task) {
      for (long row = task * kPanel; row < std::min<long>((task + 1) * kPanel, a.num_columns); row++)
        copy_column<F, true>(a.weight, a.first_column + row, a.source.row<F>(row));
    });
  });
}

EXPORT void embedding(const EmbeddingArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    worker.for_each(*a.num_rows, [&](long row) { copy_column<F, false>(a.weight, a.ids[row], a.out.row<F>(row)); });
  });
}
