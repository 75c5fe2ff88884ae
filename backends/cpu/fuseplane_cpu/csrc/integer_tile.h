// The matmul in integers: a weight's levels times activations rounded to int8, a run of kRun at a time.
//
// Each run is summed exactly, scaled, and added to a float32 total in order, so here too an output does not depend on
// its neighbours. A build without byte products decodes these weights instead.
#pragma once

#include "byte_product.h"
#include "weight.h"

#if defined(HAS_BYTE_PRODUCTS)

// A tile's work on some runs. It adds to `out`, which is [row][2 panels][16], or one row of 4 panels.
struct IntegerTask {
  const IntegerRun* x;  // [run][row]
  int num_rows, num_runs, num_panels;
  const char* codes[4];
  const float *scales, *offsets;  // from `expand_factors`
  Bits table;
  Lookahead ahead;
  float* out;
};

class IntegerMatmul {
 public:
  explicit IntegerMatmul(const Weight& w);

  long num_runs() const { return ceil_div(w_.in_features, kRun); }
  long spare_bytes() const { return 2 * num_runs() * 2 * kPanel * sizeof(float); }

  // Each writes one row, whose runs are `stride` apart.
  template <class F>
  void round(const RowReader<F>& read, long expert, IntegerRun* run, int stride) const;
  void copy(const int8_t* codes, float scale, IntegerRun* run, int stride) const;

  // Expands the panels' scales once for all the tiles that follow. With no `spare`, each tile does so as it goes.
  void open(const long (&panels)[2], char* spare);
  void multiply(int rows, const IntegerRun* x, const long* panels, int num_panels, const Lookahead& ahead, float* out) const;

 private:
  void finish(IntegerRun& run, float scale) const;

  const Weight& w_;
  void (*tile_)(IntegerTask&);
  int part_, shift_;  // the depths that share a scale in the tile; `level_shift`
  Bits table_;
  float* expanded_ = nullptr;
};

#endif
