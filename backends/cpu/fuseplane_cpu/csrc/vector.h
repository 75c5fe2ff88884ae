// Vectors of the build's width, and arithmetic on them. Every intrinsic on vectors that the kernels use is in this file.
//
// The build defines ISA_ and the name of one set in build.py. In all but the portable set it also turns off
// contraction, so a result is rounded where the source says, however the compiler has inlined it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(ISA_AMX)
#define ISA_AVX512_BF16
#endif
#if defined(ISA_AVX512_BF16)
#define ISA_AVX512_VNNI
#endif
#if defined(ISA_AVX512_VNNI)
#define ISA_AVX512
#endif
#if defined(ISA_AVX_VNNI)
#define ISA_AVX2
#endif
#if defined(ISA_NEON_DOTPROD) || defined(ISA_NEON_BF16)
#define ISA_NEON
#endif

#if !defined(ISA_PORTABLE)
#define HAS_BYTE_PRODUCTS
#endif
#if defined(ISA_AVX512_VNNI) || defined(ISA_AVX_VNNI) || defined(ISA_NEON)
#define HAS_QUADS
#endif
#if defined(ISA_AVX512_VNNI) || defined(ISA_NEON_BF16)
#define HAS_BYTE_MATRICES
#endif
#if !defined(ISA_PORTABLE) && !defined(ISA_AMX) && !defined(ISA_NEON_BF16)
#define HAS_TWELVE_BITS  // the other sets unpack whole panels, however few the rows
#endif
#if defined(ISA_AVX512_BF16) || defined(ISA_NEON_BF16)
#define HAS_BFLOAT16_PRODUCTS
#elif defined(ISA_AVX512) || defined(ISA_AVX2)
#define HAS_FIXED_POINT
#endif

#if defined(INTRINSICS_HEADER)
#include INTRINSICS_HEADER
#elif defined(ISA_NEON)
#include <arm_neon.h>
#elif !defined(ISA_PORTABLE)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// kTileRows rows of two vectors of sums, and their operands, fill the registers.
#if defined(ISA_AVX512)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(ISA_NEON)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Keeps a running sum in one register, in program order. Left alone, GCC shuffles a full tile through the stack.
template <class T>
INLINE void pin(T& value) {
  T own = value;  // were the operand an array's element, GCC would keep its store
#if defined(ISA_NEON)
  asm volatile("" : "+w"(own));
#elif !defined(ISA_PORTABLE) && !defined(INTRINSICS_HEADER)
  asm volatile("" : "+v"(own));
#endif
  value = own;
}

// The same pointer, though the compiler no longer knows it, and so keeps nothing from it in a register.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

INLINE Vec splat(float value) { return value - Vec{}; }
// If either is NaN, these give `b`.
INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec vmin(Vec a, Vec b) { return a < b ? a : b; }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Combines the lanes in a fixed tree.
template <class Combine>
INLINE float reduce(Vec v, Combine combine) {
#if defined(ISA_AVX512)
  v = combine(v, __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  v = combine(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
  v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
  v = combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
#elif defined(ISA_AVX2)
  v = combine(v, __builtin_shufflevector(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
  v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
  v = combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
#else
  v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
  v = combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2));
#endif
  return v[0];
}

INLINE float lane_sum(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
INLINE float lane_max(Vec v) { return reduce(v, [](Vec a, Vec b) { return vmax(a, b); }); }

#if defined(ISA_NEON)

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Bits widen(Halves h) { return (Bits)vmovl_u16((uint16x4_t)h); }
INLINE Vec from_float16(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_float16(Vec v) { return (Halves)vcvt_f16_f32(v); }
INLINE Ints widen(LaneBytes b) { return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(&b))))); }
INLINE Ints dot_short_pairs(Shorts a, Shorts b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }

#elif defined(ISA_AVX512)

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Bits widen(Halves h) { return (Bits)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE Vec from_float16(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_float16(Vec v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints widen(LaneBytes b) { return (Ints)_mm512_cvtepi8_epi32((__m128i)b); }
// Each sums neighbouring products: of unsigned and signed bytes, saturating; and of signed 16-bit numbers.
INLINE Shorts dot_byte_pairs(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints dot_short_pairs(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
// Byte by byte, `a` negated where `b` is negative. Where `b` is 0 it may be anything.
INLINE Bits with_signs(Bits a, Bits b) { return (Bits)((Bytes)b < 0 ? -(Bytes)a : (Bytes)a); }
// The entry for each byte of `codes`, which is below 16. `table` repeats its 16 bytes.
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes); }

#elif defined(ISA_AVX2)

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Bits widen(Halves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE Vec from_float16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves to_float16(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints widen(LaneBytes b) {
  typedef int64_t Pair __attribute__((vector_size(16)));
  return (Ints)_mm256_cvtepi8_epi32((__m128i)Pair{(int64_t)b, 0});
}
INLINE Shorts dot_byte_pairs(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints dot_short_pairs(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Bits with_signs(Bits a, Bits b) { return (Bits)_mm256_sign_epi8((__m256i)a, (__m256i)b); }
INLINE Bits look_up(Bits table, Bits codes) { return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes); }

#else

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Bits widen(Halves h) { return __builtin_convertvector(h, Bits); }
INLINE Ints widen(LaneBytes b) { return __builtin_convertvector(b, Ints); }

INLINE Bits look_up(Bits table, Bits codes) {
  Bytes found;
  UNROLL for (int i = 0; i < 16; i++) found[i] = ((Bytes)table)[((Bytes)codes)[i]];
  return (Bits)found;
}

INLINE Vec from_float16(Halves h) {
  Bits bits = widen(h), magnitude = bits & 0x7fff;
  Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  Bits normal = (magnitude << 13) + (112u << 23), special = (magnitude << 13) | 0x7f800000;
  return (Vec)((bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special));
}

INLINE Halves to_float16(Vec v) {
  Bits bits = (Bits)v, magnitude = bits & 0x7fffffff;
  // Beside 0.5, a float32's last place is a subnormal float16's, so the addition does the rounding.
  Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Bits special = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  Bits half = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : special;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
}

#endif

// sum += a * b. Given the intrinsic, GCC picks a form that overwrites a factor, and then spends moves on a full tile.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(ISA_PORTABLE) || defined(INTRINSICS_HEADER) || defined(ISA_NEON)
  pin(sum = multiply_add(a, b, sum));
#else
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

// NEON multiplies by one lane, where GCC would first copy it to the others.
INLINE void add_product(Vec& sum, Vec a, float b) {
#if defined(ISA_NEON)
  Vec own = sum;  // as in `pin`
  asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(own) : "w"(a), "w"(b));
  sum = own;
#else
  add_product(sum, a, splat(b));
#endif
}

// Without this prefix, the assembler gives a VNNI instruction its AVX-512 encoding.
#if defined(ISA_AVX_VNNI)
#define VNNI(instruction) "%{vex%} " instruction
#else
#define VNNI(instruction) instruction
#endif

#if defined(HAS_QUADS)
// Each lane of `a` holds four bytes, which on x86 are unsigned. Every lane of `b` holds the same four signed ones.
INLINE void add_quads(Ints& sum, Bits a, Bits b) {
#if defined(ISA_NEON)
  Ints own = sum;  // as in `pin`
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(own) : "w"(a), "w"(((Vec)b)[0]));
  sum = own;
#elif !defined(INTRINSICS_HEADER)
  Ints own = sum;  // as in `pin`
  asm volatile(VNNI("vpdpbusd %2, %1, %0") : "+v"(own) : "v"(a), "v"(b));
  sum = own;
#elif defined(ISA_AVX512)
  sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
  sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#endif
}

// What must be added to a signed byte of `a`.
#if defined(ISA_NEON)
constexpr int kQuadOffset = 0;
#else
constexpr int kQuadOffset = 128;
#endif
#endif

#if defined(HAS_FIXED_POINT)
// The low 16 bits of each lane of `a`, and then of `b`.
INLINE Shorts low_halves(Bits a, Bits b) {
#if defined(ISA_AVX512)
  return __builtin_shufflevector((Shorts)a, (Shorts)b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                 32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62);
#else
  return __builtin_shufflevector((Shorts)a, (Shorts)b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
#endif
}

// Each lane of `a` and `b` holds two signed 16-bit numbers. The sum wraps.
INLINE void add_pairs(Ints& sum, Bits a, Bits b) {
#if defined(HAS_QUADS) && !defined(INTRINSICS_HEADER)
  asm volatile(VNNI("vpdpwssd %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
#else
  pin(sum = (Ints)((Bits)sum + (Bits)dot_short_pairs((Shorts)a, (Shorts)b)));
#endif
}
#endif

INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }
INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }
// So that the largest of some values cannot pass over a NaN.
INLINE Vec nan_to_infinity(Vec v) { return vmin(v, splat(INFINITY)); }
// The low byte of each is that of the nearest integer, or at a tie the even one. For magnitudes below 2^22.
INLINE Ints nearest(Vec v) { return (Ints)(v + 0x1.8p23f) - 0x4b400000; }
INLINE LaneBytes narrow(Ints v) { return __builtin_convertvector(v, LaneBytes); }

// A small float with a sign, `kExponent` and `kMantissa` bits, at the top of each lane. It has no infinity or NaN.
template <int kExponent, int kMantissa>
INLINE Vec from_minifloat(Bits top) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  constexpr uint32_t kField = ((1u << (kExponent + kMantissa)) - 1) << (31 - kExponent - kMantissa);
  const Vec normal = (Vec)(((top & kField) >> (8 - kExponent)) + ((127u - kBias) << 23));
  // Read as a normal number, a subnormal one is halved and gains a leading 1. Undoing that gives the smaller value.
  return (Vec)((Bits)vmin(normal, normal + normal - 2.f / (1 << kBias)) | (top & 0x80000000));
}

// E4M3, with its NaN.
INLINE Vec from_float8(LaneBytes codes) {
  const Bits top = (Bits)widen(codes) << 24;
  return (Vec)((Bits)from_minifloat<4, 3>(top) | (Bits)(top << 1 == 0xfe000000));
}

// E4M3, rounded to the nearest and clamped. NaN takes the code after 448's, which is that of NaN.
INLINE LaneBytes to_float8(Vec v) {
  const Vec size = v == v ? vmin(magnitude(v), splat(448)) : splat(480);
  const Bits normal = ((Bits)size - (120u << 23) + 0x7ffff + ((Bits)size >> 20 & 1)) >> 20;
  return narrow((size < 0x1p-6f ? nearest(size * 512) : (Ints)normal) | (Ints)((Bits)v >> 24 & 0x80));
}

INLINE Vec from_bfloat16(Halves h) { return (Vec)(widen(h) << 16); }

#if defined(ISA_AVX512_BF16)

INLINE Halves to_bfloat16(Vec v) { return (Halves)_mm512_cvtneps_pbh(v); }
INLINE Vec round_to_bfloat16(Vec v) { return from_bfloat16(to_bfloat16(v)); }
// Each lane of `a` and `b` holds two bfloat16 values.
INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#elif defined(ISA_NEON_BF16)

INLINE Halves to_bfloat16(Vec v) { return (Halves)vreinterpret_u16_bf16(vcvt_bf16_f32(v)); }
INLINE Vec round_to_bfloat16(Vec v) { return from_bfloat16(to_bfloat16(v)); }
INLINE bfloat16x8_t as_pairs(Bits v) { return vreinterpretq_bf16_u32((uint32x4_t)v); }
INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) { return vbfdotq_f32(sum, as_pairs(a), as_pairs(b)); }

// Each half of `a` is a row and of `b` a column, of four bfloat16 values or eight signed bytes. Lane 2 * i + j gains row
// i times column j. The architecture defines the first's result as that of two `dot_pairs`, to the bit.
INLINE void add_matrix_product(Vec& sum, Bits a, Bits b) { pin(sum = vbfmmlaq_f32(sum, as_pairs(a), as_pairs(b))); }
INLINE void add_matrix_product(Ints& sum, Bits a, Bits b) {
  Ints own = sum;  // as in `pin`
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(own) : "w"(a), "w"(b));
  sum = own;
}
INLINE Bits pair_rows(uint64_t first, uint64_t second) { return (Bits)uint64x2_t{first, second}; }

// Turns two steps of four columns into both steps of the first two columns, and of the last two.
INLINE void pair_columns(Bits& near, Bits& far) {
  const Bits first = __builtin_shufflevector(near, far, 0, 4, 1, 5);
  far = __builtin_shufflevector(near, far, 2, 6, 3, 7), near = first;
}

// One of the two rows in the sums of two pairs of columns.
template <class Sums>
INLINE Sums unpaired_row(int row, Sums a, Sums b) {
  return row ? __builtin_shufflevector(a, b, 2, 3, 6, 7) : __builtin_shufflevector(a, b, 0, 1, 4, 5);
}

#else

// The upper half of each lane is the nearest bfloat16, or at a tie the even one.
INLINE Bits bfloat16_on_top(Vec v) {
  const Bits bits = (Bits)v;
  return v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}
INLINE Halves to_bfloat16(Vec v) { return __builtin_convertvector(bfloat16_on_top(v) >> 16, Halves); }
INLINE Vec round_to_bfloat16(Vec v) { return (Vec)(bfloat16_on_top(v) & 0xffff0000); }

#endif

constexpr float kLog2E = 1.44269504f;

// 2 to the x, for x below 127. Results under 2^-125 are 0. The rough form is right to 1e-4, and the other to 2e-7.
template <bool kRough = false>
INLINE Vec exp2(Vec x) {
  // Each has the least relative error from -1/2 to 1/2, among the polynomials that give 1 at 0.
  constexpr float kCubic[] = {1.f, 6.9328296e-1f, 2.4221117e-1f, 5.5008847e-2f};
  constexpr float kQuintic[] = {1.f, 6.9314698e-1f, 2.4022242e-1f, 5.5507338e-2f, 9.6715166e-3f, 1.3264737e-3f};
  constexpr int kDegree = kRough ? 3 : 5;
  const float* terms = kRough ? kCubic : kQuintic;
  // At this size a float32's last place is 1, so the sum's low bits hold the nearest integer, with an exponent's bias.
  constexpr float kShift = 0x1.8p23f + 127;
  Vec shifted = x + kShift, fraction = x - (shifted - kShift), power = splat(terms[kDegree]);
  UNROLL for (int term = kDegree - 1; term >= 0; term--) power = multiply_add(power, fraction, splat(terms[term]));
  return x < -125.f ? Vec{} : power * (Vec)((Bits)shifted << 23);
}

// The natural logarithm of a positive, normal x.
INLINE Vec log(Vec x) {
  // x = mantissa * 2^exponent, with the mantissa within a factor of sqrt(2) of 1.
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
  Vec mantissa = (Vec)((Bits)x - ((Bits)exponent << 23));
  Vec s = (mantissa - 1.f) / (mantissa + 1.f), square = s * s, series = splat(2.f / 9);
  UNROLL for (int odd = 7; odd > 0; odd -= 2) series = multiply_add(series, square, splat(2.f / odd));
  return multiply_add(to_floats(exponent), splat(0.69314718f), series * s);
}

INLINE Vec one_plus_exp(Vec x) { return 1.f + exp2(vmin(splat(126.f), x * kLog2E)); }
INLINE Vec silu(Vec x) { return x / one_plus_exp(-x); }
INLINE Vec squared_relu(Vec x) { return x < 0 ? Vec{} : x * x; }

// The tanh form, which is x times a sigmoid.
INLINE Vec gelu(Vec x) {
  constexpr float kSlope = -2 * 0.79788456f;
  return x / one_plus_exp(x * multiply_add(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// Near 0 the quotient would cancel, so there it is the Taylor series.
INLINE Vec tanh(Vec x) {
  constexpr float kTerms[] = {1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835};
  Vec series = splat(kTerms[4]);
  UNROLL for (int term = 3; term >= 0; term--) series = multiply_add(series, x * x, splat(kTerms[term]));
  return magnitude(x) < 0.25f ? x * series : 1 - 2 / one_plus_exp(x + x);
}
