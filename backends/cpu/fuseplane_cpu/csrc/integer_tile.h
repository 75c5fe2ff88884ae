// The matmul in integers: a weight's levels times activations rounded to int8, a run of kRun at a time.
//
// Each run is summed exactly, scaled, and added to a float32 total in order, so here too an output does not depend on
// its neighbours. A build without byte products decodes these weights instead.
#pragma once

#include "byte_product.h"
#include "weight.h"

#if defined(HAS_BYTE_PRODUCTS)

// A tile's work. `out` is [row][2 panels][16], or one row of 4 panels.
struct IntegerTask {
  const Weight& weight;
  const IntegerRun* x;  // [run][row]
  int num_rows, num_panels;
  const long* panels;
  const float* scales;  // from `expand_factors`, with any offsets after them
  Bits table;
  const Lookahead& ahead;
  float* out;
};

struct IntegerTiles {
  void (*any)(const IntegerTask&), (*lone_row)(const IntegerTask&);  // the second may be null
  int shift;  // their `level_shift`
};

class IntegerMatmul {
 public:
  explicit IntegerMatmul(const Weight& w);

  long num_runs() const { return ceil_div(w_.in_features, kRun); }
  bool has_lone_row() const { return tiles_.lone_row; }  // which takes four panels, and needs no `open`
  int shift() const { return tiles_.shift; }
  long spare_bytes() const { return 2 * num_runs() * 2 * kPanel * sizeof(float); }

  // Each writes one row, whose runs are `stride` apart.
  template <class F>
  void round(const RowReader<F>& read, long expert, IntegerRun* run, int stride) const;
  void copy(const int8_t* codes, float scale, IntegerRun* run, int stride) const;

  // Expands the panels' scales for the tiles that follow.
  void open(const long (&panels)[2], long num_rows, char* spare);
  void multiply(int rows, const IntegerRun* x, const long* panels, int num_panels, const Lookahead& ahead, float* out) const;

 private:
  void finish(IntegerRun& run, float scale) const;

  const Weight& w_;
  const IntegerTiles tiles_;
  Bits table_;
  float* expanded_ = nullptr;
};

#endif
