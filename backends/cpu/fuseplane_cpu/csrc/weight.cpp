// Moving whole rows of a weight into and out of its panels.
#include "weight.h"

#include "fixed_point.h"
#include "team.h"

namespace {

struct PackArguments {
  Matrix source;
  int64_t first_column, num_columns;
  Weight weight;  // dense or in fixed point, and zeroed
  const float* inverse_balance;  // for fixed point
};

struct SquaresArguments {
  Matrix source;  // bfloat16
  int64_t num_rows, width, rows_per_sum;
  Matrix sums;  // zeroed, and padded to whole runs
};

struct EmbeddingArguments {
  const int32_t* num_rows;
  const int32_t* ids;
  Matrix out;
  Weight weight;
  int64_t first_id;  // ids outside the table are another rank's, and give zeros
};

// Calls copy(place in the row, place in the panel's column, bytes), in whole packs where it can.
template <class F, class Copy>
INLINE void along_column(long width, Copy copy) {
  long k = 0;
  for (; k + F::kPack <= width; k += F::kPack) copy(k, k * kPanel, F::kPack * sizeof(Stored<F>));
  if (k < width) copy(k, k * kPanel, sizeof(Stored<F>));
}

// Writes the codes of a column, and returns its unit.
float column_in_fixed_point(const uint16_t* from, long width, const float* inverse_balance, uint16_t* codes) {
  auto read = [=](long k) { return read_some<BFloat16>(from + k, width - k) * load<Vec>(inverse_balance + k); };
  Vec peak = {};
  float longest = 0;
  for (long start = 0; start < width; start += kFixedGroup) {
    Vec squares = {};
    for (long k = start; k < std::min(width, start + kFixedGroup); k += kLanes) {
      const Vec v = read(k);
      squares += v * v, peak = vmax(peak, v * v);
    }
    const float square = lane_sum(squares);
    if (square > longest || square != square) longest = square;
  }
  const float unit = unit_for(std::max(longest / (kWeightRoom * kWeightRoom), lane_max(peak))), inverse = 1 / unit;
  for (long k = 0; k < width; k += kLanes) store(codes + k, to_fixed(read(k), inverse));
  return unit;
}

}  // namespace

// Each row is first scaled to a length of 1, so that a few large ones do not decide the sums.
EXPORT void sum_squares(const SquaresArguments& a, Worker& worker) {
  worker.for_each(ceil_div(a.num_rows, a.rows_per_sum), [&](long task) {
    float* sums = a.sums.row<Float32>(task);
    for (long row = task * a.rows_per_sum, width = a.width; row < std::min((task + 1) * a.rows_per_sum, a.num_rows); row++) {
      const uint16_t* from = a.source.row<BFloat16>(row);
      auto square = [=](long k) {
        const Vec v = read_some<BFloat16>(from + k, width - k);
        return v * v;
      };
      Vec total = {};
      for (long k = 0; k < width; k += kLanes) total += square(k);
      const float inverse = 1 / lane_sum(total);
      if (!(inverse > 0 && inverse < INFINITY)) continue;
      for (long k = 0; k < width; k += kLanes) store(sums + k, multiply_add(square(k), splat(inverse), load<Vec>(sums + k)));
    }
  });
}

EXPORT void pack_linear(const PackArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    auto* codes = reinterpret_cast<uint16_t*>(worker.scratch(a.weight.depth<F>() * sizeof(uint16_t)));
    worker.for_each(ceil_div(a.num_columns, kPanel), [&](long task) {
      for (long row = task * kPanel; row < std::min<long>((task + 1) * kPanel, a.num_columns); row++) {
        const long column = a.first_column + row;
        const Stored<F>* from = a.source.row<F>(row);
        if constexpr (std::is_same_v<F, BFloat16>) {
          if (a.weight.element == kFixed) {
            a.weight.column_scales[column] = column_in_fixed_point(from, a.weight.in_features, a.inverse_balance, codes);
            from = codes;
          }
        }
        Stored<F>* to = reinterpret_cast<Stored<F>*>(a.weight.panel<F>(column / kPanel)) + column % kPanel * F::kPack;
        along_column<F>(a.weight.in_features, [=](long k, long place, size_t bytes) { std::memcpy(to + place, from + k, bytes); });
      }
    });
  });
}

EXPORT void embedding(const EmbeddingArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    auto* spare = reinterpret_cast<Stored<F>*>(worker.scratch(a.weight.depth<F>() * kPanel * sizeof(Stored<F>)));
    worker.for_each(*a.num_rows, [&](long row) {
      const long id = a.ids[row] - a.first_id;
      Stored<F>* to = a.out.row<F>(row);
      if (id < 0 || id >= a.weight.out_features) return (void)std::fill_n(to, a.weight.in_features, 0);
      const Stored<F>* from = dense_panel<F>(a.weight, id / kPanel, spare) + id % kPanel * F::kPack;
      along_column<F>(a.weight.in_features, [=](long k, long place, size_t bytes) { std::memcpy(to + k, from + place, bytes); });
    });
  });
}
