// The x86 intrinsics that the kernels use, in plain C++, so that any machine can run any set's kernels.
//
// Each follows the instruction's documented arithmetic to the bit. Where the real instructions exist,
// test_instruction_sets.py holds the two to the same results.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

// Out of line: unrolled into every tile, these loops would take minutes to compile.
#define EMULATED inline __attribute__((noinline))

typedef float __m256 __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef short __m256bh __attribute__((vector_size(32)));
typedef short __m512bh __attribute__((vector_size(64)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace emulated {

// Lane `index` of a vector that is read as values of type T.
template <class T, class Vector>
inline T lane(const Vector& vector, int index) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof(T), sizeof(T));
  return value;
}

// The vector whose lanes are `make(0)`, `make(1)` and so on.
template <class Vector, class Make>
inline Vector lanes(Make make) {
  decltype(make(0)) values[sizeof(Vector) / sizeof(make(0))];
  for (unsigned index = 0; index < sizeof values / sizeof *values; index++) values[index] = make(index);
  return lane<Vector>(values, 0);
}

inline float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                          : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                         : std::ldexp(float(fraction), -24);
  return bits >> 15 ? -magnitude : magnitude;
}

inline uint16_t to_float16(float value) {
  const int sign = std::signbit(value) << 15;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(magnitude, 10 - exponent))));
}

// The bfloat16 instructions read and write subnormals as zero.
inline float flushed(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }
inline float from_bfloat16(uint16_t bits) { return flushed(lane<float>(uint32_t(bits) << 16, 0)); }

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = lane<uint32_t>(flushed(value), 0), kept = bits >> 16, dropped = bits & 0xffff;
  return std::isnan(value) ? kept | 0x40 : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept & 1));
}

// The sum of `count` neighbouring products, from lane `count * index` on.
template <class A, class B, class Vector>
inline int32_t dot(const Vector& a, const Vector& b, int index, int count) {
  uint32_t sum = 0;
  for (int i = count * index; i < count * (index + 1); i++) sum += int32_t(lane<A>(a, i)) * lane<B>(b, i);
  return sum;
}

inline int16_t saturated(int32_t value) { return std::clamp(value, -32768, 32767); }
inline int8_t signed_like(int8_t value, int8_t sign) { return sign < 0 ? -value : sign ? value : 0; }

}  // namespace emulated

// Defines an intrinsic by the value of its result's lane `i`.
#define INTRINSIC(Result, name, parameters, ...)                \
  EMULATED Result name parameters {                             \
    using namespace emulated;                                   \
    return lanes<Result>([&](int i) { return (__VA_ARGS__); }); \
  }

INTRINSIC(__m256, _mm256_fmadd_ps, (__m256 a, __m256 b, __m256 c), std::fma(a[i], b[i], c[i]))
INTRINSIC(__m256i, _mm256_cvtepu16_epi32, (__m128i a), uint32_t(lane<uint16_t>(a, i)))
INTRINSIC(__m256, _mm256_cvtph_ps, (__m128i a), emulated::from_float16(lane<uint16_t>(a, i)))
INTRINSIC(__m128i, _mm256_cvtps_ph, (__m256 a, int), emulated::to_float16(a[i]))
INTRINSIC(__m256i, _mm256_cvtepi8_epi32, (__m128i a), int32_t(lane<int8_t>(a, i)))
INTRINSIC(__m256i, _mm256_maddubs_epi16, (__m256i a, __m256i b), saturated(dot<uint8_t, int8_t>(a, b, i, 2)))
INTRINSIC(__m256i, _mm256_madd_epi16, (__m256i a, __m256i b), dot<int16_t, int16_t>(a, b, i, 2))
INTRINSIC(__m256i, _mm256_shuffle_epi8, (__m256i a, __m256i b), lane<int8_t>(a, (i & ~15) + lane<int8_t>(b, i)))
INTRINSIC(__m256i, _mm256_sign_epi8, (__m256i a, __m256i b), signed_like(lane<int8_t>(a, i), lane<int8_t>(b, i)))

INTRINSIC(__m512, _mm512_fmadd_ps, (__m512 a, __m512 b, __m512 c), std::fma(a[i], b[i], c[i]))
INTRINSIC(__m512i, _mm512_cvtepu16_epi32, (__m256i a), uint32_t(lane<uint16_t>(a, i)))
INTRINSIC(__m512, _mm512_cvtph_ps, (__m256i a), emulated::from_float16(lane<uint16_t>(a, i)))
INTRINSIC(__m256i, _mm512_cvtps_ph, (__m512 a, int), emulated::to_float16(a[i]))
INTRINSIC(__m512i, _mm512_cvtepi8_epi32, (__m128i a), int32_t(lane<int8_t>(a, i)))
INTRINSIC(__m512i, _mm512_maddubs_epi16, (__m512i a, __m512i b), saturated(dot<uint8_t, int8_t>(a, b, i, 2)))
INTRINSIC(__m512i, _mm512_shuffle_epi8, (__m512i a, __m512i b), lane<int8_t>(a, (i & ~15) + lane<int8_t>(b, i)))
INTRINSIC(__m512i, _mm512_madd_epi16, (__m512i a, __m512i b), dot<int16_t, int16_t>(a, b, i, 2))

INTRINSIC(__m512i, _mm512_dpbusd_epi32, (__m512i sum, __m512i a, __m512i b),
          lane<int32_t>(sum, i) + dot<uint8_t, int8_t>(a, b, i, 4))

INTRINSIC(__m256i, _mm256_dpbusd_avx_epi32, (__m256i sum, __m256i a, __m256i b),
          lane<int32_t>(sum, i) + dot<uint8_t, int8_t>(a, b, i, 4))

INTRINSIC(__m256bh, _mm512_cvtneps_pbh, (__m512 a), emulated::to_bfloat16(a[i]))

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  // The upper pair of each lane is added first.
  for (int i = 31; i >= 0; i--)
    sum[i / 2] = emulated::flushed(
        std::fma(emulated::from_bfloat16(a[i]), emulated::from_bfloat16(b[i]), emulated::flushed(sum[i / 2])));
  return sum;
}

// AMX. Where the processor would raise an exception, these abort.
namespace emulated {

struct Tile {
  int rows, row_bytes;
  char data[16][64];
};
inline thread_local Tile tiles[8];

inline Tile& configured(int index) {
  if (!tiles[index].rows || !tiles[index].row_bytes || tiles[index].row_bytes % 4) std::abort();
  return tiles[index];
}

// Calls update(a sum, its row of `left`, its column of `right`, how many 4-byte steps those have).
template <class Sum, class Update>
inline void multiply_tiles(int sums, int left, int right, Update update) {
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  if (&c == &a || &c == &b || &a == &b || c.rows != a.rows || c.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows) std::abort();
  for (int n = 0; n < c.row_bytes / 4; n++) {
    char column[64];
    for (int k = 0; k < b.rows; k++) std::memcpy(column + 4 * k, b.data[k] + 4 * n, 4);
    for (int m = 0; m < c.rows; m++) update(reinterpret_cast<Sum*>(c.data[m])[n], a.data[m], column, b.rows);
  }
}

}  // namespace emulated

EMULATED void _tile_release() { std::fill_n(emulated::tiles, 8, emulated::Tile{}); }

EMULATED void _tile_loadconfig(const void* config) {
  const uint8_t* bytes = static_cast<const uint8_t*>(config);
  uint8_t understood[64] = {1};  // palette 1, and zeros in all that is reserved
  for (int i = 0; i < 8; i++) {
    emulated::tiles[i] = {bytes[48 + i], bytes[16 + 2 * i], {}};
    understood[48 + i] = std::min<int>(bytes[48 + i], 16), understood[16 + 2 * i] = std::min<int>(bytes[16 + 2 * i], 64);
  }
  if (std::memcmp(bytes, understood, 64)) std::abort();
}

EMULATED void _tile_zero(int index) { std::memset(emulated::configured(index).data, 0, 16 * 64); }

EMULATED void _tile_loadd(int index, const void* from, long stride) {
  emulated::Tile& tile = emulated::configured(index);
  for (int row = 0; row < tile.rows; row++) std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

EMULATED void _tile_stored(int index, void* to, long stride) {
  const emulated::Tile& tile = emulated::configured(index);
  for (int row = 0; row < tile.rows; row++) std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.row_bytes);
}

EMULATED __attribute__((optimize("O2"), flatten)) void _tile_dpbssd(int sums, int left, int right) {
  using namespace emulated;
  multiply_tiles<int32_t>(sums, left, right, [](int32_t& sum, const char(&row)[64], const char(&column)[64], int steps) {
    sum += dot<int8_t, int8_t>(row, column, 0, 4 * steps);
  });
}

// The even and the odd products are summed apart, from zero.
EMULATED __attribute__((optimize("O2"), flatten)) void _tile_dpbf16ps(int sums, int left, int right) {
  using namespace emulated;
  multiply_tiles<float>(sums, left, right, [](float& sum, const char(&row)[64], const char(&column)[64], int steps) {
    float parts[2] = {};
    for (int i = 0; i < 2 * steps; i++)
      parts[i % 2] = flushed(std::fma(from_bfloat16(lane<uint16_t>(row, i)), from_bfloat16(lane<uint16_t>(column, i)), parts[i % 2]));
    sum = flushed(flushed(sum) + flushed(parts[0] + parts[1]));
  });
}
