// The ops that treat each row alone, for the sites that no linear layer absorbs.
#include "formats.h"
#include "team.h"

namespace {

struct RowArguments {
  const int32_t* num_rows;
  Matrix x, y, out;  // `y` is the other addend, the norm's weight, or the row numbers
  int64_t width, format;  // of `out`
  int64_t group;  // values normalised together
  double eps;
};

template <class Body>
INLINE void for_each_row(const RowArguments& a, Worker& worker, Body body) {
  with_format(a.format, [&](auto format) { worker.for_each(*a.num_rows, [&](long row) { body(format, row); }); });
}

}  // namespace

EXPORT void add(const RowArguments& a, Worker& worker) {
  for_each_row(a, worker, [&](auto format, long row) {
    using F = decltype(format);
    for (long i = 0, left = a.width; left > 0; i += kLanes, left -= kLanes) {
      Vec sum = read_some<F>(a.x.row<F>(row) + i, left) + read_some<F>(a.y.row<F>(row) + i, left);
      write_some<F>(a.out.row<F>(row) + i, left, sum);
    }
  });
}

EXPORT void silu_and_mul(const RowArguments& a, Worker& worker) {
  for_each_row(a, worker, [&](auto format, long row) {
    using F = decltype(format);
    const Stored<F>*gate = a.x.row<F>(row), *up = gate + a.width;
    for (long i = 0, left = a.width; left > 0; i += kLanes, left -= kLanes)
      write_some<F>(a.out.row<F>(row) + i, left, silu(read_some<F>(gate + i, left)) * read_some<F>(up + i, left));
  });
}

EXPORT void rms_norm(const RowArguments& a, Worker& worker) {
  for_each_row(a, worker, [&](auto format, long row) {
    using F = decltype(format);
    for (long start = 0; start < a.width; start += a.group) {
      const Stored<F>* x = a.x.row<F>(row) + start;
      const float inverse = inverse_rms<F>(x, a.group, a.eps);
      for (long i = 0, left = a.group; left > 0; i += kLanes, left -= kLanes) {
        Vec v = normalised<F>(read_some<F>(x + i, left), inverse, read_some<F>(a.y.row<F>(0) + i, left));
        write_some<F>(a.out.row<F>(row) + start + i, left, v);
      }
    }
  });
}

EXPORT void take_rows(const RowArguments& a, Worker& worker) {
  for_each_row(a, worker, [&](auto format, long row) {
    using F = decltype(format);
    std::copy_n(a.x.row<F>(reinterpret_cast<const int32_t*>(a.y.data)[row]), a.width, a.out.row<F>(row));
  });
}
