// An encoder's attention and activation, and pooling.
#include "states.h"
#include "team.h"

namespace {

struct Sequences {
  const int32_t *query_starts, *seq_count;
};

struct AttentionArguments {
  Sequences sequences;
  Matrix query, key, value, out;
  int64_t num_heads, head_size, format;
};

enum Function { kIdentity, kGelu, kGeluTanh, kRelu, kTanh };  // as in encoder.py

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

// Attention has a query in each lane, so a softmax never sums across lanes, and keys and values need no transposing.
constexpr long kQueries = 2 * kLanes, kTaskQueries = 128, kPoolColumns = 64;

// out[row] = the sum over k of left[row * row_step + k * depth_step] * right[k], for kRows rows of two vectors.
template <int kRows>
INLINE void multiply_rows(const float* left, long row_step, long depth_step, long depth, const Vec* right, Vec* out) {
  Vec sums[kRows][2];
  UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = Vec{};
  for (const Vec* end = right + 2 * depth; right < end; right += 2, left += depth_step) {
    UNROLL for (int r = 0; r < kRows; r++) {
      const Vec factor = splat(left[r * row_step]);
      add_product(sums[r][0], right[0], factor), add_product(sums[r][1], right[1], factor);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) out[2 * r] = sums[r][0], out[2 * r + 1] = sums[r][1];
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
void attend(const AttentionArguments& a, long head, long start, long length, long first, long last, Worker& worker) {
  const long size = a.head_size, padded = round_up(size, kLanes), column = head * size, rows = length + 3;
  float* keys = reinterpret_cast<float*>(worker.scratch(sizeof(float) * (2 * rows * padded + (rows + 2 * padded + 3) * kQueries + padded)));
  float *values = keys + rows * padded, *queries = values + rows * padded, *mixed = queries + padded * kQueries;
  float* row = mixed + (padded + 3) * kQueries;
  Vec* scores = reinterpret_cast<Vec*>(row + padded);
  auto read = [&](const Matrix& from, long token, float* to) {
    for (long i = 0; i < size; i += kLanes) store(to + i, read_some<F>(from.row<F>(start + token) + column + i, size - i));
  };
  for (long token = 0; token < length; token++) read(a.key, token, keys + token * padded), read(a.value, token, values + token * padded);

  const float scale = kLog2E / std::sqrt(float(size));
  for (; first < last; first += kQueries) {
    const long count = std::min(kQueries, last - first);
    if (count < kQueries) std::fill_n(queries, size * kQueries, 0.f);
    for (long q = 0; q < count; q++) {
      read(a.query, first + q, row);
      for (long i = 0; i < size; i++) queries[i * kQueries + q] = row[i] * scale;
    }
    multiply(length, keys, padded, 1, size, reinterpret_cast<Vec*>(queries), scores);
    Vec peaks[2] = {scores[0], scores[1]}, totals[2] = {};
    for (long k = 1; k < length; k++) UNROLL for (int v = 0; v < 2; v++) peaks[v] = vmax(peaks[v], scores[2 * k + v]);
    for (long k = 0; k < length; k++) UNROLL for (int v = 0; v < 2; v++) totals[v] += scores[2 * k + v] = exp2(scores[2 * k + v] - peaks[v]);
    multiply(size, values, 1, padded, length, scores, reinterpret_cast<Vec*>(mixed));
    for (long q = 0; q < count; q++) {
      const float inverse = 1 / totals[q / kLanes][q % kLanes];
      for (long i = 0; i < size; i++) row[i] = mixed[i * kQueries + q];
      for (long i = 0; i < size; i += kLanes) write_some<F>(a.out.row<F>(start + first + q) + column + i, size - i, load<Vec>(row + i) * inverse);
    }
  }
}

// x times the normal distribution below it, right to 1e-7. The logarithm of the tail beyond |x| is a minimax polynomial.
INLINE Vec exact_gelu(Vec x) {
  constexpr float kTerms[] = {-9.99999094e-1f, -1.151145f, -4.5893461e-1f, -5.32054625e-2f, 7.9540548e-3f, -7.32417851e-4f, 2.90548378e-5f};
  constexpr int kDegree = sizeof kTerms / sizeof *kTerms - 1;
  const Vec size = vmin(magnitude(x), splat(6.5f));
  Vec power = splat(kTerms[kDegree]);
  UNROLL for (int term = kDegree - 1; term >= 0; term--) power = multiply_add(power, size, splat(kTerms[term]));
  return multiply_add(-size, exp2(power), vmax(Vec{}, x));
}

template <class Compute>
INLINE void map_values(const ActivateArguments& a, Worker& worker, Compute compute) {
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    auto run = [&](auto out_format) {
      using Out = decltype(out_format);
      worker.for_each(*a.num_rows, [&](long row) {
        const Stored<F>* x = a.x.row<F>(row);
        Stored<Out>* out = a.out.row<Out>(row);
        for (long i = 0, left = a.width; left > 0; i += kLanes, left -= kLanes) write_some<Out>(out + i, left, compute(read_some<F>(x + i, left)));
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
EXPORT void encoder_attention(const AttentionArguments& a, Worker& worker) {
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
  switch (a.function) {
    case kGelu: return map_values(a, worker, [](Vec x) { return exact_gelu(x); });
    case kGeluTanh: return map_values(a, worker, [](Vec x) { return gelu(x); });
    case kRelu: return map_values(a, worker, [](Vec x) { return vmax(Vec{}, x); });
    case kTanh: return map_values(a, worker, [](Vec x) { return tanh(x); });
    default: return map_values(a, worker, [](Vec x) { return x; });
  }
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
