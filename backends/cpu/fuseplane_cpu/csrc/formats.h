// The number formats, and rows of values in them.
//
// Stored:  one value in memory.
// Operand: what a matmul broadcasts: float32, or bfloat16 where the processor multiplies it directly.
// kPack:   how many values that follow each other along the summed axis sit together in a panel (see tile.h).
#pragma once

#include "vector.h"

struct Float32 {
  using Stored = float;
  using Operand = Float32;
  static constexpr int kPack = 1;
  static INLINE Vec read(const Stored* from) { return load<Vec>(from); }
  static INLINE void write(Stored* to, Vec v) { store(to, v); }
  static INLINE Vec round(Vec v) { return v; }
};

struct Float16 {
  using Stored = uint16_t;
  using Operand = Float32;
  static constexpr int kPack = 1;
  static INLINE Vec read(const Stored* from) { return from_float16(load<Halves>(from)); }
  static INLINE void write(Stored* to, Vec v) { store(to, to_float16(v)); }
  static INLINE Vec round(Vec v) { return from_float16(to_float16(v)); }
};

struct BFloat16 {
  using Stored = uint16_t;
#if defined(HAS_BFLOAT16_PRODUCTS)
  using Operand = BFloat16;
#else
  using Operand = Float32;
#endif
  static constexpr int kPack = 2;
  static INLINE Vec read(const Stored* from) { return from_bfloat16(load<Halves>(from)); }
  static INLINE void write(Stored* to, Vec v) { store(to, to_bfloat16(v)); }
  static INLINE Vec round(Vec v) { return round_to_bfloat16(v); }
};

constexpr int kNanCode = -128;  // of int8 activations, whose numbers end at -127

template <class F>
using Stored = typename F::Stored;

// The codes are those of instruction.py.
template <class Body>
INLINE void with_format(int64_t code, Body body) {
  code == 0 ? body(Float32{}) : code == 1 ? body(Float16{}) : body(BFloat16{});
}

// The next `count` values, or a vector of them if there are more. Missing lanes are 0.
template <class F>
INLINE Vec read_some(const Stored<F>* from, long count) {
  if (__builtin_expect(count >= kLanes, 1)) return F::read(from);
  Stored<F> padded[kLanes] = {};
  std::copy_n(from, std::max(count, 0L), padded);
  return F::read(padded);
}

template <class F>
INLINE void write_some(Stored<F>* to, long count, Vec v) {
  if (__builtin_expect(count >= kLanes, 1)) return F::write(to, v);
  Stored<F> padded[kLanes];
  F::write(padded, v);
  std::copy_n(padded, std::max(count, 0L), to);
}

// RMSNorm. Like every argument from Python, its fields are 8 bytes each.
struct Norm {
  const float* weight;  // null: there is none
  double eps;
  int64_t round_first;
};

// Reads `count` values as vectors, normalised if there is a norm.
template <class F>
class RowReader {
 public:
  INLINE RowReader(const Stored<F>* row, long count, const Norm& norm)
      : row_(row), weight_(norm.weight), count_(count), round_first_(norm.round_first) {
    if (!weight_) return;
    Vec sum = {};
    for (long i = 0; i < count; i += kLanes) {
      const Vec v = read_some<F>(row + i, count - i);
      sum = multiply_add(v, v, sum);
    }
    inverse_ = 1.f / std::sqrt(lane_sum(sum) / count + float(norm.eps));
  }

  // Some of the row. With a constant `count`, reading it needs no test for the end.
  INLINE RowReader part(long start, long count) const {
    RowReader some = *this;
    some.row_ += start, some.count_ = count;
    if (weight_) some.weight_ += start;
    return some;
  }

  INLINE Vec operator()(long i) const { return weight_ ? F::round(unrounded(i)) : read_some<F>(row_ + i, count_ - i); }

  // F::write of the same, without converting back and forth.
  INLINE void write(Stored<F>* to, long i) const {
    if (weight_) F::write(to, unrounded(i));
    else if (i + kLanes <= count_) std::memcpy(to, row_ + i, kLanes * sizeof *to);
    else F::write(to, (*this)(i));
  }

 private:
  INLINE Vec unrounded(long i) const {
    const Vec v = read_some<F>(row_ + i, count_ - i) * inverse_;
    return (round_first_ ? F::round(v) : v) * read_some<Float32>(weight_ + i, count_ - i);
  }

  const Stored<F>* row_;
  const float* weight_;
  long count_;
  bool round_first_;
  float inverse_ = 0;
};

// An activation: rows of contiguous values.
struct Matrix {
  char* data;
  int64_t row_bytes;

  template <class F>
  Stored<F>* row(long index) const {
    return reinterpret_cast<Stored<F>*>(data + index * row_bytes);
  }
};
