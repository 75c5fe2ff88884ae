// Moving whole rows of a weight into and out of its panels.
#include "weight.h"

#include "team.h"

namespace {

struct PackArguments {
  Matrix source;
  int64_t first_column, num_columns;
  Weight weight;  // zeroed; dense, or to be converted to fixed point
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

}  // namespace

EXPORT void pack_linear(const PackArguments& a, Worker& worker) {
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
    worker.for_each(ceil_div(a.num_columns, kPanel), [&](long task) {
      for (long row = task * kPanel; row < std::min<long>((task + 1) * kPanel, a.num_columns); row++) {
        const long column = a.first_column + row;
        const Stored<F>* from = a.source.row<F>(row);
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
