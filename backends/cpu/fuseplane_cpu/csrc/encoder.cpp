// An encoder's attention and activation, and pooling.
#include "states.h"
#include "team.h"

namespace {

struct Sequences {
  const int32_t *query_starts, *seq_count;
};

struct EncoderAttentionArguments {
  Sequences sequences;
  Matrix query, key, value, out;
  int64_t num_heads, head_size, format;
};

enum Function { kIdentity, kGeluErf, kGeluTanh, kRelu, kTanh };  // as in encoder.py

struct ActivateArguments {
  const int32_t* num_rows;
  Matrix x, out;
  int64_t width, format, out_format, function;
};

enum PoolMode { kFirst, kMean, kMax };  // as in encoder.py

struct PoolArguments {
  Sequences sequences;
  States states;  // its slots may be null
  Matrix x, out;
  const int32_t* positions;
  int64_t width, format, mode;
};

// Attention has a query in each lane, so a softmax never sums across lanes.
constexpr long kQueries = 2 * kLanes, kTaskQueries = 128, kPoolColumns = 64;
constexpr float kTailEnd = 6.5f;  // beyond it, GELU is ReLU to 3e-10

// out[row] = the sum over k of left[row * row_step + k * depth_step] * right[k], for kRows rows of two vectors.
template <int kRows>
__attribute__((noinline)) void multiply_rows(const float* left, long row_step, long depth_step, long depth, const Vec* right, Vec* out) {
  Vec sums[kRows][2];
  UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = Vec{};
  do {
    const Vec first = right[0], second = right[1];
    UNROLL for (int r = 0; r < kRows; r++) {
      const float factor = left[r * row_step];
      add_product(sums[r][0], first, factor), add_product(sums[r][1], second, factor);
    }
    right += 2, left += depth_step;
  } while (--depth);
  // Were these one copy of the array, GCC would keep the sums in memory.
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < 2; v++) *opaque(out + 2 * r + v) = sums[r][v];
}

// The last few rows go four at a time, so `left` and `out` have up to three spare ones.
INLINE void multiply(long rows, const float* left, long row_step, long depth_step, long depth, const Vec* right, Vec* out) {
  long row = 0;
  for (; rows - row >= kTileRows + 4 || rows - row == kTileRows; row += kTileRows)
    multiply_rows<kTileRows>(left + row * row_step, row_step, depth_step, depth, right, out + 2 * row);
  for (; row < rows; row += 4) multiply_rows<4>(left + row * row_step, row_step, depth_step, depth, right, out + 2 * row);
}

// One head, for the sequence's queries from `first` to `last`.
template <class F>
void attend(const EncoderAttentionArguments& a, long head, long start, long length, long first, long last, Worker& worker) {
  const long size = a.head_size, padded = round_up(size, kQueries), column = head * size, rows = length + 3;
  // Keys are [token][padded], values [kQueries columns][token], queries [padded][query], and scores [token][query].
  float* keys = reinterpret_cast<float*>(worker.scratch(sizeof(float) * (2 * rows * padded + (rows + padded) * kQueries)));
  float *values = keys + rows * padded, *queries = values + rows * padded;
  Vec* scores = reinterpret_cast<Vec*>(queries + padded * kQueries);
  auto at = [=](const Matrix& matrix, long token) { return matrix.row<F>(start + token) + column; };
  const Matrix query = a.query, key = a.key, value = a.value, out = a.out;
  for (long token = 0; token < length; token++) {
    for (long i = 0; i < padded; i += kLanes) {
      store(keys + token * padded + i, read_some<F>(at(key, token) + i, size - i));
      store(values + (i / kQueries * length + token) * kQueries + i % kQueries, read_some<F>(at(value, token) + i, size - i));
    }
  }

  const float scale = kLog2E / std::sqrt(float(size));
  for (; first < last; first += kQueries) {
    const long count = std::min(kQueries, last - first);
    if (count < kQueries) std::fill_n(queries, size * kQueries, 0.f);
    for (long q = 0; q < count; q++) {
      for (long i = 0; i < size; i += kLanes) {
        const Vec scaled = read_some<F>(at(query, first + q) + i, size - i) * scale;
        UNROLL for (int lane = 0; lane < kLanes; lane++) queries[(i + lane) * kQueries + q] = scaled[lane];
      }
    }
    multiply(length, keys, padded, 1, size, reinterpret_cast<Vec*>(queries), scores);
    Vec peaks[2] = {scores[0], scores[1]}, totals[2] = {};
    for (long k = 1; k < length; k++) UNROLL for (int v = 0; v < 2; v++) peaks[v] = vmax(peaks[v], scores[2 * k + v]);
    for (long k = 0; k < length; k++) {
      UNROLL for (int v = 0; v < 2; v++) totals[v] += scores[2 * k + v] = exp2(scores[2 * k + v] - peaks[v]);
      // A head is a few cache lines of each row, which the processor does not foresee. The next task is the next head.
      for (long i = size; k < count && i < 2 * size; i += 64 / sizeof(Stored<F>))
        for (const Matrix* matrix : {&query, &key, &value, &out}) __builtin_prefetch(at(*matrix, first + k) + i, 0, 2);
    }
    const Vec inverses[2] = {1 / totals[0], 1 / totals[1]};
    for (long i = 0; i < size; i += kQueries) {
      Vec mixed[2 * (kQueries + 3)];
      multiply(count, reinterpret_cast<float*>(scores), 1, kQueries, length, reinterpret_cast<Vec*>(values + i * length), mixed);
      for (long q = 0; q < count; q++) {
        const float inverse = reinterpret_cast<const float*>(inverses)[q];
        UNROLL for (int v = 0; v < 2; v++) write_some<F>(at(out, first + q) + i + v * kLanes, size - i - v * kLanes, mixed[2 * q + v] * inverse);
      }
    }
  }
}

// The logarithm to base 2 of the normal distribution's tail beyond |x|: a minimax polynomial that gives GELU to 1e-7.
INLINE Vec log_tail(Vec x) {
  constexpr float kTerms[] = {-9.99999094e-1f, -1.151145f, -4.5893461e-1f, -5.32054625e-2f, 7.9540548e-3f, -7.32417851e-4f, 2.90548378e-5f};
  const Vec size = vmin(magnitude(x), splat(kTailEnd));
  Vec sum = splat(kTerms[6]);
  UNROLL for (int term = 5; term >= 0; term--) sum = multiply_add(sum, size, splat(kTerms[term]));
  return sum;
}

// out = finish(x, begin(x)). Two short loops let the processor overlap more of these long chains than one would.
template <class Begin, class Finish>
INLINE void map_values(const ActivateArguments& a, Worker& worker, Begin begin, Finish finish) {
  const long width = a.width;
  Vec* begun = reinterpret_cast<Vec*>(worker.scratch(round_up(width, kLanes) * sizeof(float)));
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    auto run = [&](auto out_format) {
      using Out = decltype(out_format);
      worker.for_each(*a.num_rows, [=, &a](long row) {
        const Stored<F>* x = a.x.row<F>(row);
        Stored<Out>* out = a.out.row<Out>(row);
        for (long i = 0; i < width; i += kLanes) begun[i / kLanes] = begin(read_some<F>(x + i, width - i));
        for (long i = 0; i < width; i += kLanes) write_some<Out>(out + i, width - i, finish(read_some<F>(x + i, width - i), begun[i / kLanes]));
      });
    };
    a.out_format == a.format ? run(format) : run(Float32{});
  });
}

template <class F>
void pool_columns(const PoolArguments& a, long sequence, long first, long last) {
  const long start = a.sequences.query_starts[sequence], end = a.sequences.query_starts[sequence + 1];
  const bool has_state = a.states.slots.data;
  const float* source = has_state ? a.states.source<Float32>(sequence) : nullptr;
  Vec totals[kPoolColumns / kLanes];
  for (long i = first; source && i < last; i += kLanes) totals[(i - first) / kLanes] = read_some<Float32>(source + i, last - i);
  for (long token = start; token < end; token++) {
    float* target = has_state ? a.states.target<Float32>(token) : nullptr;
    const float share = a.mode == kMean ? 1.f / (a.positions[token] + 1) : 1;
    for (long i = first; i < last; i += kLanes) {
      const Vec x = read_some<F>(a.x.row<F>(token) + i, last - i);
      Vec& total = totals[(i - first) / kLanes];
      if (token == start && !source) total = x;
      else if (a.mode != kFirst) total = a.mode == kMean ? total + x : x == x ? vmax(x, total) : x;
      write_some<F>(a.out.row<F>(token) + i, last - i, total * share);
      if (target) write_some<Float32>(target + i, last - i, total);
    }
  }
}

}  // namespace

// Sequence s owns the parts from number query_starts[s] / kTaskQueries + s, which leaves a few of them empty.
EXPORT void encoder_attention(const EncoderAttentionArguments& a, Worker& worker) {
  const int32_t* starts = a.sequences.query_starts;
  const long num_seqs = *a.sequences.seq_count;
  auto first_part = [&](const int32_t& start) { return start / kTaskQueries + (&start - starts); };
  with_format(a.format, [&](auto format) {
    worker.for_each(first_part(starts[num_seqs]) * a.num_heads, [&](long task) {
      const long part = task / a.num_heads;
      const int32_t* own = std::partition_point(starts, starts + num_seqs, [&](const int32_t& one) { return first_part(one) <= part; }) - 1;
      const long length = own[1] - own[0], first = (part - first_part(*own)) * kTaskQueries;
      if (first < length) attend<decltype(format)>(a, task % a.num_heads, *own, length, first, std::min(first + kTaskQueries, length), worker);
    });
  });
}

EXPORT void activate(const ActivateArguments& a, Worker& worker) {
  if (a.function == kGeluErf) {
    return map_values(a, worker, [](Vec x) { return log_tail(x); }, [](Vec x, Vec tail) {
      return multiply_add(-vmin(magnitude(x), splat(kTailEnd)), exp2(tail), vmax(Vec{}, x));
    });
  }
  map_values(a, worker, [function = a.function](Vec x) {
    return function == kGeluTanh ? gelu(x) : function == kTanh ? tanh(x) : function == kRelu ? vmax(Vec{}, x) : x;
  }, [](Vec, Vec result) { return result; });
}

EXPORT void pool(const PoolArguments& a, Worker& worker) {
  const long parts = ceil_div(a.width, kPoolColumns);
  with_format(a.format, [&](auto format) {
    worker.for_each(*a.sequences.seq_count * parts, [&](long task) {
      const long first = task % parts * kPoolColumns;
      pool_columns<decltype(format)>(a, task / parts, first, std::min<long>(first + kPoolColumns, a.width));
    });
  });
}
