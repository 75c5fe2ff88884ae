// Linear layers, with RMSNorm folded in before, and an activation or the residual after.
//
// A task is a block of rows times a pair of panels: one from the first half of the weight, and its twin in the second.
// A thread then reads two long streams, and a gate meets its up projection.
#include <utility>

#include "amx_tile.h"
#include "byte_matrices.h"
#include "experts.h"
#include "fixed_tile.h"
#include "float8_tile.h"
#include "integer_tile.h"
#include "team.h"
#include "twelve_bits.h"

namespace {

// A thread keeps one block of rows in its cache while the weights stream past.
constexpr long kBlockBytes = 256 << 10, kMinBlockRows = kExpertBlockRows, kMaxBlockRows = 192;
// How far ahead a tile asks for weights that it alone will read, in two streams and in four.
constexpr long kLeadBytes = 2048, kShortLeadBytes = 512;
constexpr long kOverrunBytes = 256;  // an integer tile may read a few rows too many

enum Activation { kNoActivation, kReluSquared, kSilu, kGelu, kClamped };  // as in linear.py

struct LinearArguments {
  const int32_t* num_rows;
  Matrix x, out;
  Weight weight;
  int64_t in_integers, float32_out;
  Matrix x_scales;  // if given, `x` is int8 codes
  Norm norm;
  Matrix residual;  // its data may be null
  int64_t activation;
  double gate_alpha, gate_limit;
  Grouping grouping;
  const int32_t* order;  // act-order: [expert][depth], the input that each depth multiplies; may be null
  int64_t num_heads;  // each multiplies its own slice of every row by its own weight, as if it were an expert
  int64_t opens_pages;  // a lone row's, as in `Lookahead`

  bool is_gated() const { return activation >= kSilu; }
};

template <class Gemm>
void multiply_pair_by_pair(Gemm& gemm, const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) {
  for (int i = 0; i < 4; i += 2) {
    gemm.open({panels[i], panels[i + 1]}, 1);
    gemm.multiply(1, x, {panels[i], panels[i + 1]}, {{ahead.next[i], ahead.next[i + 1]}, ahead.bytes_per_step, ahead.opens_pages}, sums + i * kPanel);
  }
}

// The kinds of GEMM. Each prepares a tile of rows, opens a pair of panels for a block, and multiplies them. It may ask for
// spare memory, given the bytes of a block's operands. A GEMM whose `step_bytes` is 0 decodes its panels as it opens them.
template <class F>
struct FloatGemm {
  static constexpr int kRows = kTileRows;
  const LinearArguments& a;
  WholePanels<F> open_panels = {};
  Stored<F>* spare = nullptr;

  long row_bytes() const { return round_up(a.weight.in_features, kRun) * sizeof(Operand<F>); }
  long spare_bytes(long) const { return a.weight.element == kDense ? 0 : 2 * a.weight.depth<F>() * kPanel * sizeof(Stored<F>); }
  void use_memory(char* own, const char*) { spare = reinterpret_cast<Stored<F>*>(own); }
  long step_bytes() const { return a.weight.element == kDense ? kPanel * F::kPack * sizeof(Stored<F>) : 0; }

  __attribute__((noinline)) void prepare(const RowReader<F> read, long, long, int rows, int r, char* tile) const {
    Operand<F>* to = reinterpret_cast<Operand<F>*>(tile) + r * kRun;
    auto write_run = [&](const RowReader<F>& run) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < kRun; i += kLanes) {
        if constexpr (std::is_same_v<typename F::Operand, F>) run.write(to + i, i);
        else F::Operand::write(to + i, run(i));
      }
      to += rows * kRun;
    };
    const long width = a.weight.in_features, whole = width / kRun * kRun;
    for (long k = 0; k < whole; k += kRun) write_run(read.part(k, kRun));
    if (whole < width) write_run(read.part(whole, width - whole));
  }
  void open(const long (&panels)[2], long) {
    for (int i = 0; i < 2; i++) open_panels.start[i] = dense_panel<F>(a.weight, panels[i], spare + i * a.weight.depth<F>() * kPanel);
  }
  void multiply(int rows, const char* x, const long (&)[2], const Lookahead& ahead, float* sums) const {
    tile<F>(rows, reinterpret_cast<const Operand<F>*>(x), a.weight.depth<F>(), open_panels, kRun, ahead, sums, 2L * kPanel);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) const {
    WholePanels<F, 4> dense;
    for (int i = 0; i < 4; i++) dense.start[i] = reinterpret_cast<const Stored<F>*>(a.weight.panel<F>(panels[i]));
    tile_of<F, 1>(reinterpret_cast<const Operand<F>*>(x), a.weight.depth<F>(), dense, kRun, ahead, sums, 0);
  }
};

#if defined(ISA_AMX)
struct AmxGemm : FloatGemm<BFloat16> {
  static constexpr int kRows = kAmxRows;

  void multiply(int rows, const char* x, const long (&)[2], const Lookahead& ahead, float* sums) const {
    amx_tile(rows, reinterpret_cast<const uint16_t*>(x), a.weight.depth<BFloat16>(), open_panels, ahead, sums);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) {
    multiply_pair_by_pair(*this, x, panels, ahead, sums);
  }
};
#endif

#if defined(HAS_FIXED_POINT)
// What fails the rules of fixed_bound.h goes to the GEMM in floating point.
class FixedGemm {
 public:
  static constexpr int kRows = kTileRows;

  explicit FixedGemm(const LinearArguments& a) : weight_(a.weight), exact_{a}, row_bytes_(fixed_row_bytes(a.weight.depth<BFloat16>())) {}

  long row_bytes() const { return row_bytes_; }
  long spare_bytes(long operand_bytes) const { return exact_.spare_bytes(0) + 2 * operand_bytes; }
  long step_bytes() const { return kStepBytes; }
  void use_memory(char* own, const char* operands) {
    exact_.use_memory(own, operands);
    operands_ = operands, float_tiles_ = own + exact_.spare_bytes(0);
  }

  __attribute__((noinline)) void prepare(const RowReader<BFloat16> read, long, long expert, int rows, int r, char* tile) {
    store(tile + rows * row_bytes_ - (rows - r) * sizeof(FixedRow), prepare_fixed(read, weight_.in_features, weight_.input_scales_of(expert), rows, r, tile));
    held_[(tile - operands_) / row_bytes_] = 0;
  }
  void open(const long (&)[2], long) {}

  void multiply(int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) {
    if (!suits_any(rows, x, panels[0])) return multiply_exactly((1 << rows) - 1, rows, x, panels, ahead, sums);
    fixed_tile<kRows>(rows, x, weight_, panels, ahead, sums);
    mend(rows, x, panels, sums);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) {
    const bool is_whole = suits_any(1, x, panels[0]) && suits_any(1, x, panels[2]);
    if (is_whole) fixed_tile_of<1>(x, weight_, panels, ahead, sums);
    for (int i = 0; i < 4; i += 2) {
      if (is_whole) mend(1, x, {panels[i], panels[i + 1]}, sums + i * kPanel);
      else multiply(1, x, {panels[i], panels[i + 1]}, {{ahead.next[i], ahead.next[i + 1]}, ahead.bytes_per_step}, sums + i * kPanel);
    }
  }

 private:
  using RowSet = uint32_t;  // a bit for each row of a tile

  const FixedRow* rows_of(const char* x, int rows) const { return reinterpret_cast<const FixedRow*>(x + rows * row_bytes_) - rows; }

  INLINE bool suits_any(int rows, const char* x, long index) const {
    const FixedPanel &panel = weight_.fixed_panel(index), &twin = weight_.fixed_panel(index + weight_.num_pairs());
    __builtin_prefetch(&panel + 2), __builtin_prefetch(&twin + 2), __builtin_prefetch(&twin);
    for (int r = 0; panel.corrections && r < rows; r++)
      if (rows_of(x, rows)[r].bulk >= panel.bulk_needed) return true;
    return false;
  }

  INLINE void mend(int rows, const char* x, const long (&panels)[2], float* sums) {
    const FixedRow* row = rows_of(x, rows);
    const FixedPanel first = weight_.fixed_panel(panels[0]), second = weight_.fixed_panel(panels[1]);
    RowSet failed = 0;
    auto judge = [&](auto biased) __attribute__((always_inline)) {
      for (int r = 0; r < rows; r++) {
        const uint32_t logs = sum_logs([&](int which, int lane) { return biased(load<Vec>(sums + (2 * r + which) * kPanel + lane), which, lane); });
        const int least = std::min(int(logs & 0xffff) - first.log_sizes, int(logs >> 16) - second.log_sizes);
        if (__builtin_expect(row[r].bulk < first.bulk_needed || least < row[r].least_logs, 0)) failed |= 1 << r;
      }
    };
    if (!weight_.bias) judge([](Vec sum, int, int) { return sum; });
    else judge([&](Vec sum, int which, int lane) { return sum + load<Vec>(weight_.bias + panels[which] * kPanel + lane); });
    if (failed) multiply_exactly(failed, rows, x, panels, Lookahead{{x, x}}, sums);
  }

  // The exact panels serve all the tiles of a block, and a tile's chosen rows serve pair after pair.
  __attribute__((noinline)) void multiply_exactly(
      RowSet chosen, int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) {
    if (std::exchange(open_panel_, panels[0]) != panels[0]) exact_.open(panels, rows);
    const long first_row = (x - operands_) / row_bytes_;
    const int count = __builtin_popcount(chosen);
    char* floats = float_tiles_ + 2 * (x - operands_);
    auto for_each_chosen = [=](auto body) {
      for (int r = 0, place = 0; r < rows; r++)
        if (chosen >> r & 1) body(r, place++);
    };
    if (std::exchange(held_[first_row], chosen) != chosen)
      for_each_chosen([&](int r, int place) { exact_.prepare(rows_of(x, rows)[r].read, 0, 0, count, place, floats); });
    alignas(64) float results[kRows][2 * kPanel];
    exact_.multiply(count, floats, panels, ahead, results[0]);
    for_each_chosen([&](int r, int place) { std::memcpy(sums + r * 2 * kPanel, results[place], sizeof *results); });
  }

  const Weight& weight_;
  FloatGemm<BFloat16> exact_;
  const long row_bytes_;
  const char* operands_ = nullptr;
  char* float_tiles_ = nullptr;  // each at twice its fixed-point tile's offset
  RowSet held_[kMaxBlockRows];  // the rows in each of those, by the tile's first row
  long open_panel_ = -1;
};
#endif

#if defined(HAS_TWELVE_BITS)
struct TwelveBitGemm : FloatGemm<BFloat16> {
  bool is_unpacked = false;

  long step_bytes() const { return kStepBytes * 12 / 16; }
  void open(const long (&panels)[2], long num_rows) {
    if ((is_unpacked = num_rows > 2)) FloatGemm::open(panels, num_rows);
  }
  void multiply(int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) const {
    if (is_unpacked) FloatGemm::multiply(rows, x, panels, ahead, sums);
    else rows == 1 ? stream<1>(x, panels, ahead, sums) : stream<2>(x, panels, ahead, sums);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) const { stream<1>(x, panels, ahead, sums); }

 private:
  template <int kFewRows, int kCount>
  void stream(const char* x, const long (&panels)[kCount], const Lookahead& ahead, float* sums) const {
    twelve_bit_tile_of<kFewRows>(reinterpret_cast<const Operand<BFloat16>*>(x), a.weight, panels, ahead, sums);
  }
};
#endif

// See float8_tile.h. Its groups are whole runs.
template <class F>
struct Float8Gemm : FloatGemm<F> {
  static constexpr bool kCanStream = std::is_same_v<Operand<F>, float>;  // else a tile sums in another order
  using Wide = std::conditional_t<std::is_same_v<Operand<F>, Operand<BFloat16>>, BFloat16, Float16>;
  bool is_widened = false;

  long step_bytes() const { return kCanStream ? kPanel * Wide::kPack : 0; }

  void open(const long (&panels)[2], long num_rows) {
    const Weight& w = this->a.weight;
    is_widened = !kCanStream || num_rows > kFloat8Rows;
    for (int i = 0; is_widened && i < 2; i++) widen_float8<Wide>(w.panel<F>(panels[i]), w.depth<F>(), widened(i));
  }
  void multiply(int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) const {
    multiply_groups(rows, x, panels, 2, ahead, sums);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) const {
    multiply_groups(1, x, panels, 4, ahead, sums);
  }

 private:
  uint16_t* widened(int which) const { return reinterpret_cast<uint16_t*>(this->spare) + which * this->a.weight.template depth<F>() * kPanel; }

  void multiply_groups(int rows, const char* x, const long* panels, int count, Lookahead ahead, float* sums) const {
    const Weight& w = this->a.weight;
    const long depth = w.depth<F>(), size = w.groups.size;
    std::fill_n(sums, rows * count * kPanel, 0.f);
    for (long k = 0, group = 0; k < depth; k += size, group++) {
      const auto* values = reinterpret_cast<const Operand<F>*>(x) + k * rows;
      const long length = std::min(size, depth - k);
      alignas(64) float part[kTileRows * 2 * kPanel];
      PanelFactors factors[4];
      w.groups.read(panels, count, group, factors);
      if (is_widened) {
        tile<Wide>(rows, values, length, WholePanels<Wide>{{widened(0) + k * kPanel, widened(1) + k * kPanel}}, kRun, ahead, +part, 2L * kPanel);
      } else if constexpr (kCanStream) {
        const char* codes[4];
        for (int p = 0; p < count; p++) codes[p] = w.panel<F>(panels[p]) + k * kPanel;
        (rows == 2 ? float8_tile_of<2, 2> : count == 2 ? float8_tile_of<1, 2> : float8_tile_of<1, 4>)(values, length, codes, ahead, part);
      }
      for (int p = 0; p < count; p++) {
        ahead.next[p] += length / Wide::kPack * ahead.bytes_per_step;
        for (int row = p * kPanel; row < rows * count * kPanel; row += count * kPanel) {
          UNROLL for (int v = 0; v < kPanelVectors; v++) {
            const int place = row + v * kLanes;
            store(sums + place, multiply_add(load<Vec>(part + place), factors[p].scales[v], load<Vec>(sums + place)));
          }
        }
      }
    }
  }
};

#if defined(HAS_BYTE_PRODUCTS)
template <class F>
struct IntegerGemm {
  static constexpr int kRows = kIntegerRows;
  const LinearArguments& a;
  IntegerMatmul matmul{a.weight};
  char* spare = nullptr;

  long row_bytes() const { return matmul.num_runs() * sizeof(IntegerRun); }
  long spare_bytes(long) const { return matmul.spare_bytes(); }
  void use_memory(char* own, const char*) { spare = own; }
  long step_bytes() const { return kStepBytes; }

  void prepare(const RowReader<F>& read, long row, long expert, int rows, int r, char* tile) const {
    IntegerRun* run = reinterpret_cast<IntegerRun*>(tile) + r;
    if (a.x_scales.data) matmul.copy(reinterpret_cast<const int8_t*>(a.x.row<F>(row)), *a.x_scales.row<Float32>(row), run, rows);
    else matmul.round(read, expert, run, rows);
  }
  void open(const long (&panels)[2], long num_rows) { matmul.open(panels, num_rows, spare); }
  void multiply(int rows, const char* x, const long (&panels)[2], const Lookahead& ahead, float* sums) const {
    matmul.multiply(rows, reinterpret_cast<const IntegerRun*>(x), panels, 2, ahead, sums);
  }
  void multiply_four(const char* x, const long (&panels)[4], const Lookahead& ahead, float* sums) {
    if (matmul.has_lone_row()) matmul.multiply(1, reinterpret_cast<const IntegerRun*>(x), panels, 4, ahead, sums);
    else multiply_pair_by_pair(*this, x, panels, ahead, sums);
  }
};
#endif

// `spare` has room for two rows.
template <class F>
INLINE RowReader<F> input_row(const LinearArguments& a, long row, long expert, Stored<F>* spare) {
  const long width = a.weight.in_features;
  const RowReader<F> read(a.x.row<F>(row) + (a.num_heads ? expert * width : 0), width, a.norm);
  if (!a.order) return read;
  Stored<F>* plain = spare + width;
  for (long k = 0; k < width; k += kLanes) F::write(plain + k, read(k));
  for (long k = 0; k < width; k++) spare[k] = plain[a.order[expert * width + k]];
  return RowReader<F>(spare, width, Norm{});
}

template <class F>
INLINE void fetch_row(const LinearArguments& a, long row) {
  fetch(a.x.row<F>(row), a.weight.in_features * sizeof(Stored<F>));
}

// A gate leaves its result in the first panel's sums. Short loops let the processor overlap many of these long chains.
template <class F>
INLINE void activate(const LinearArguments& a, int rows, float* sums) {
  auto each = [&](auto body) {
    for (float* row = sums; row < sums + rows * 2 * kPanel; row += 2 * kPanel)
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) body(*(Vec*)(row + lane), *(Vec*)(row + kPanel + lane));
  };
  each([](Vec& gate, Vec& up) { gate = F::round(gate), up = F::round(up); });
  if (a.activation == kSilu) return each([](Vec& gate, Vec up) { gate = silu(gate) * up; });
  if (a.activation == kGelu) return each([](Vec& gate, Vec up) { gate = gelu(gate) * up; });
  if (a.activation == kReluSquared) return each([](Vec& one, Vec& twin) { one = squared_relu(one), twin = squared_relu(twin); });
  each([limit = splat(a.gate_limit), slope = float(-a.gate_alpha)](Vec& gate, Vec up) {
    gate = vmin(limit, gate);
    gate = gate / one_plus_exp(gate * slope) * (vmax(-limit, vmin(limit, up)) + 1);
  });
}

// Writes `count` columns of one panel's sums from `place` on.
template <class F, class Out>
INLINE void write_panel(const LinearArguments& a, long first_row, int rows, long place, long count, const float* sums) {
  const Matrix out = a.out, residual = a.residual;
  auto each = [&](auto value) {
    for (int r = 0; r < rows; r++) {
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Vec v = value(load<Vec>(sums + r * 2 * kPanel + lane), first_row + r, lane);
        write_some<Out>(out.row<Out>(first_row + r) + place + lane, count - lane, v);
      }
    }
  };
  if (!residual.data) return each([](Vec v, long, int) { return v; });
  each([&](Vec v, long row, int lane) { return F::round(v) + read_some<F>(residual.row<F>(row) + place + lane, count - lane); });
}

template <class F>
__attribute__((flatten)) void finish_tile(const LinearArguments& a, long expert, long first_row, int rows, long pair, float* sums) {
  const long half = a.weight.num_pairs() * kPanel, width = a.is_gated() ? a.weight.out_features / 2 : a.weight.out_features;
  for (int lane = 0; a.weight.bias && lane < 2 * kPanel; lane += kLanes) {
    const Vec bias = load<Vec>(a.weight.bias + (2 * expert + lane / kPanel) * half + pair * kPanel + lane % kPanel);
    for (int r = 0; r < rows; r++) *(Vec*)(sums + r * 2 * kPanel + lane) += bias;
  }
  if (a.activation) activate<F>(a, rows, sums);
  for (int twin = 0; twin < (a.is_gated() ? 1 : 2); twin++, sums += kPanel) {
    const long column = pair * kPanel + twin * half, count = width - column;
    const long place = column + (a.num_heads ? expert * width : 0);
    if (a.float32_out) write_panel<F, Float32>(a, first_row, rows, place, count, sums);
    else if (count < kPanel) write_panel<F, F>(a, first_row, rows, place, count, sums);
    else write_panel<F, F>(a, first_row, rows, place, kPanel, sums);  // compiled without the tests for an edge
  }
}

// A tile's results lie in as many cache lines as it has rows, and another thread may have touched them last.
template <class F>
INLINE void fetch_results(const LinearArguments& a, long first_row, int rows, long pair) {
  if (a.float32_out || a.num_heads) return;
  for (int twin = 0; twin < (a.is_gated() ? 1 : 2); twin++) {
    const long column = (pair + twin * a.weight.num_pairs()) * kPanel;
    for (long row = first_row; row < first_row + rows; row++) {
      __builtin_prefetch(a.out.row<F>(row) + column, 1, 2);
      if (a.residual.data) __builtin_prefetch(a.residual.row<F>(row) + column, 0, 2);
    }
  }
}

// A lone row waits only for memory. Each half of a thread's share of the pairs gives it two streams.
template <class F, class Gemm>
void run_in_four_streams(const LinearArguments& a, Gemm& gemm, char* operand, Stored<F>* reordered, Worker& worker) {
  const long num_pairs = a.weight.num_pairs(), per_thread = ceil_div(num_pairs, 2 * worker.count);
  // The streams start while the row is prepared.
  fetch_row<F>(a, 0);
  if (a.norm.weight) fetch(a.norm.weight, a.weight.in_features * sizeof(float));
  const long own = worker.share_start(num_pairs, worker.index);
  for (long panel : {own, own + per_thread, num_pairs + own, num_pairs + own + per_thread})
    fetch(a.weight.panel<F>(panel), kShortLeadBytes);
  gemm.prepare(input_row<F>(a, 0, 0, reordered), 0, 0, 1, 0, operand);
  worker.for_each(per_thread * worker.count, [&](long task) {
    const int owner = task / per_thread;
    const long start = worker.share_start(num_pairs, owner), end = worker.share_start(num_pairs, owner + 1);
    const long first = start + task % per_thread, second = first + per_thread;
    if (first >= end) return;
    const long panels[4] = {first, num_pairs + first, second, num_pairs + second};
    const int count = second < end ? 2 : 1;
    Lookahead ahead{{}, gemm.step_bytes(), bool(a.opens_pages)};
    for (int i = 0; i < 2 * count; i++) ahead.next[i] = a.weight.panel<F>(panels[i]) + kShortLeadBytes;
    alignas(64) float sums[4 * kPanel];
    if (count == 2) {
      gemm.multiply_four(operand, panels, ahead, sums);
    } else {
      gemm.open({panels[0], panels[1]}, 1);
      gemm.multiply(1, operand, {panels[0], panels[1]}, ahead, sums);
    }
    for (int i = 0; i < count; i++) finish_tile<F>(a, 0, 0, 1, panels[2 * i], sums + i * 2 * kPanel);
  });
}

template <class F, class Gemm>
void run_linear(const LinearArguments& a, Gemm gemm, Worker& worker) {
  constexpr int kRows = Gemm::kRows;
  const long num_rows = *a.num_rows, num_pairs = a.weight.num_pairs(), panel_bytes = a.weight.panel_bytes<F>();
  const long row_bytes = gemm.row_bytes();
  const long block_tiles = std::clamp(kBlockBytes / row_bytes, round_up(kMinBlockRows, kRows), kMaxBlockRows) / kRows;
  const long num_tiles = ceil_div(num_rows, kRows), blocks_per_head = ceil_div(num_tiles, block_tiles);
  const long num_blocks = a.grouping.num_blocks ? *a.grouping.num_blocks : blocks_per_head * std::max<long>(a.num_heads, 1);
  auto block_at = [&](long index) {
    if (a.grouping.num_blocks) return a.grouping.blocks[index];
    auto start = [&](long part) { return int32_t(part_start(num_rows, num_tiles, part_start(num_tiles, blocks_per_head, part))); };
    const long part = index % blocks_per_head;
    return Block{int32_t(index / blocks_per_head), start(part), start(part + 1) - start(part)};
  };
  const long operand_bytes = block_tiles * kRows * row_bytes, width = round_up(a.weight.in_features, kLanes);
  char* spare = worker.scratch(gemm.spare_bytes(operand_bytes) + operand_bytes + 2 * width * sizeof(Stored<F>) + kOverrunBytes);
  char* operands = spare + gemm.spare_bytes(operand_bytes);
  gemm.use_memory(spare, operands);
  auto* reordered = reinterpret_cast<Stored<F>*>(operands + operand_bytes);

  if (num_rows == 1 && !a.num_heads && !a.grouping.num_blocks && gemm.step_bytes())
    return run_in_four_streams<F>(a, gemm, operands, reordered, worker);

  long prepared = -1, share = 0, share_per_step = 0;
  Block block{};
  int starts[kMaxBlockRows / kRows + 1], count = 0;  // the prepared block's tiles, by first row
  worker.for_each(num_blocks * num_pairs, [&](long task) {
    if (prepared < 0 || task < prepared * num_pairs || task >= (prepared + 1) * num_pairs) {
      block = block_at(prepared = task / num_pairs);
      count = ceil_div(block.num_rows, kRows);
      share = count == 1 ? 0 : panel_bytes / count, share_per_step = ceil_div(gemm.step_bytes(), count);
      for (int t = 0; t <= count; t++) starts[t] = part_start(block.num_rows, count, t);
      // On AVX2, three or four rows have too few sums to hide an FMA's latency. Two rows take twice the columns.
      if (std::is_base_of_v<FloatGemm<F>, Gemm> && kLanes == 8 && count == 2 && block.num_rows <= kRows + 2) starts[1] = block.num_rows - 2;
      for (int t = 0; t < count; t++) {
        for (int r = starts[t]; r < starts[t + 1]; r++) {
          const long row = a.grouping.tokens ? a.grouping.tokens[block.first_row + r] : block.first_row + r;
          if (!a.grouping.tokens && r + 2 < block.num_rows) fetch_row<F>(a, row + 2);
          const RowReader<F> read = input_row<F>(a, row, block.expert, reordered);
          gemm.prepare(read, row, block.expert, starts[t + 1] - starts[t], r - starts[t], operands + starts[t] * row_bytes);
        }
      }
    }
    const long pair = task - prepared * num_pairs;
    const long panels[2] = {2 * block.expert * num_pairs + pair, (2 * block.expert + 1) * num_pairs + pair};
    gemm.open(panels, block.num_rows);
    for (int t = 0; t < count; t++) {
      // Several tiles share the work of fetching the next pair, so that memory is busy all through the arithmetic.
      const long lead = count == 1 ? kLeadBytes : panel_bytes + share * t;
      const Lookahead ahead{{a.weight.data + panels[0] * panel_bytes + lead, a.weight.data + panels[1] * panel_bytes + lead},
                            share_per_step, count == 1};
      alignas(64) float sums[kRows * 2 * kPanel];
      if (count > 1) fetch_results<F>(a, block.first_row + starts[t], starts[t + 1] - starts[t], pair);
      gemm.multiply(starts[t + 1] - starts[t], operands + starts[t] * row_bytes, panels, ahead, sums);
      finish_tile<F>(a, block.expert, block.first_row + starts[t], starts[t + 1] - starts[t], pair, sums);
    }
  });
}

}  // namespace

EXPORT void linear(const LinearArguments& a, Worker& worker) {
#if defined(HAS_FIXED_POINT)
  if (a.weight.element == kFixed) return run_linear<BFloat16>(a, FixedGemm(a), worker);
#endif
#if defined(HAS_TWELVE_BITS)
  if (a.weight.element == kTwelveBits) return run_linear<BFloat16>(a, TwelveBitGemm{{a}}, worker);
#endif
#if defined(ISA_AMX)
  const TileRegisters registers;
#endif
  with_format(a.weight.format, [&](auto format) {
    using F = decltype(format);
#if defined(HAS_BYTE_PRODUCTS)
    if (a.in_integers) return run_linear<F>(a, WithByteMatrices<IntegerGemm<F>>{a}, worker);
#endif
#if defined(ISA_AMX)
    if constexpr (std::is_same_v<F, BFloat16>) run_linear<F>(a, AmxGemm{{a}}, worker);
    else
#endif
    if (a.weight.element == kFloat8 && a.weight.groups.size % kRun == 0) run_linear<F>(a, Float8Gemm<F>{{a}}, worker);
    else run_linear<F>(a, FloatGemm<F>{a}, worker);
  });
}
