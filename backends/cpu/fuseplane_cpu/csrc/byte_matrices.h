// The integer matmul for blocks of several tiles, on AMX, Arm's i8mm or AVX-512's VNNI.
//
// A pair of panels is decoded once into a matrix of levels, as the instruction wants them. The sums are exact, and
// are scaled and added as in integer_tile.cpp, so a row has the same bits whichever takes it.
#pragma once

#include "amx_tile.h"
#include "integer_tile.h"

#if defined(HAS_BYTE_MATRICES)

#if defined(ISA_AMX) || defined(ISA_NEON)
constexpr bool kSignedLevels = true;
constexpr long kLeastTallRows = kIntegerRows + 1;
#else
constexpr bool kSignedLevels = false;
constexpr long kLeastTallRows = 32;  // with fewer, decoding first costs more than it saves
#endif

class ByteMatrices {
 public:
  ByteMatrices(const Weight& w, int shift)
      : w_(w), num_runs_(ceil_div(w.in_features, kRun)), part_(std::min<int>(w.groups.size, kRun)), shift_(shift) {}

  long spare_bytes() const { return num_runs_ * 2 * kPanel * (kRun + 2 * sizeof(float)); }
  void open(const long (&panels)[2], char* spare);
  // Reads and writes kIntegerRows rows, of which those past `rows` mean nothing.
  void multiply(int rows, const IntegerRun* x, const Lookahead& ahead, float* out) const;

 private:
  template <int kParts>
  void tile_of(int rows, const IntegerRun* x, Lookahead ahead, float* out) const;
  template <int kParts, int kRows, bool kHasOffsets>
  void half_tile(long stride, const IntegerRun* x, Lookahead ahead, float* out) const;

  const Weight& w_;
  const long num_runs_;
  const int part_;  // the depths that share a scale: a run, or half of one
  const int shift_;  // the activations' `level_shift`, which only VNNI needs
  char* levels_ = nullptr;  // [run][2 panels][kQuads steps]
  float *scales_ = nullptr, *offsets_ = nullptr;  // from `expand_factors`
#if defined(ISA_AMX)
  const TileRegisters registers_{kIntegerRows, part_};
#endif
};

// linear.cpp's integer GEMM, which keeps the short blocks.
template <class Gemm>
struct WithByteMatrices : Gemm {
  ByteMatrices matrices{this->a.weight, this->matmul.shift()};
  bool is_tall = false;

  long spare_bytes(long operand_bytes) const { return std::max(matrices.spare_bytes(), Gemm::spare_bytes(operand_bytes)); }
  void open(const long (&panels)[2], long num_rows) {
    if ((is_tall = num_rows >= kLeastTallRows)) matrices.open(panels, this->spare);
    else Gemm::open(panels, num_rows);
  }
  void multiply(int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) const {
    if (is_tall) matrices.multiply(rows, reinterpret_cast<const IntegerRun*>(x), ahead, sums);
    else Gemm::multiply(rows, x, panels, ahead, sums);
  }
};

#else

template <class Gemm>
using WithByteMatrices = Gemm;

#endif
