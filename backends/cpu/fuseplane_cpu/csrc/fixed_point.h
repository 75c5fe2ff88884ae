// bfloat16 numbers as 16-bit integers, which some processors multiply twice as fast as float32.
//
// Some numbers share a unit, which is a power of two. One that is 128 units or more keeps every bit, and a smaller one
// moves by at most half a unit. A group of a row is shorter than 2^15 units, as a vector, and a group of a weight's
// column is shorter than 2^16. So their dot product fits in 32 bits, and it does not matter if a partial sum wraps.
#pragma once

#include "formats.h"

constexpr int kFixedGroup = 256;

// Weights may be this many times as long as rows. Short of 2, it leaves room for what rounding adds to both.
constexpr float kWeightRoom = 1.99f;

// The least unit in which a length, given by its square, is under 2^15. It is NaN if the square is not finite.
INLINE float unit_for(float square) {
  if (!(square < INFINITY)) return NAN;
  square = std::max(square, 0x1p-100f);
  const uint32_t biased = (load<uint32_t>(&square) >> 23) + 129, bits = (biased / 2 - 15) << 23;
  return load<float>(&bits);
}

// Each lane as the nearest count of units, plus kRounder. The low 16 bits are that count. `inverse` is 1 over the unit.
constexpr float kRounder = 0x1.8p23f;
INLINE Vec count_units(Vec v, Vec inverse) { return multiply_add(v, inverse, splat(kRounder)); }
