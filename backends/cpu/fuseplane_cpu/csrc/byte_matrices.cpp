#include "byte_matrices.h"

#if defined(HAS_BYTE_MATRICES)

namespace {

constexpr int kLevelPanelBytes = kQuads * kStepBytes, kLevelRunBytes = 2 * kLevelPanelBytes;

template <Element kElement>
void expand_levels(const Weight& w, long panel, long num_runs, int shift, char* levels) {
  typedef uint8_t Wrapping __attribute__((vector_size(sizeof(Bits))));
  constexpr int kBits = code_bits(kElement);
  const Wrapping gap = Wrapping{} + uint8_t((kSignedLevels ? 0 : shift) - middle_code(kElement));
  const char* codes = w.data + panel * num_runs * kBits * kStepBytes;
  const Bits table = (Bits)((Wrapping)w.repeated_table() + gap);
  for (long run = 0; run < num_runs; run++, codes += kBits * kStepBytes, levels += kLevelRunBytes) {
    for (int column = 0; column < kStepBytes; column += sizeof(Bits)) {
      Bits quads[kQuads];
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        const Bits plain = read_quad<kBits>(codes + column, quad);
        quads[quad] = kElement == kTable ? look_up(table, plain) : (Bits)((Wrapping)plain + gap);
      }
#if defined(ISA_NEON)
      UNROLL for (int quad = 0; quad < kQuads; quad += 2) pair_columns(quads[quad], quads[quad + 1]);
#endif
      UNROLL for (int quad = 0; quad < kQuads; quad++) store(levels + quad * kStepBytes + column, quads[quad]);
    }
  }
}

// Adds a part's sums, and first its offsets if there are any, to two vectors of each row's totals.
INLINE void add_part(float* out, const Ints (&sums)[kIntegerRows][2], const float* scales, const float* offsets, const IntegerRun* x) {
  auto add = [&, totals = opaque(out)](auto with_offset) __attribute__((always_inline)) {
    const Vec own[2] = {load<Vec>(scales), load<Vec>(scales + kLanes)};
    UNROLL for (int r = 0; r < kIntegerRows; r++) {
      const float row_scale = x[r].scale;
      UNROLL for (int v = 0; v < 2; v++) {
        float* total = totals + r * 2 * kPanel + v * kLanes;
        store(total, multiply_add(to_floats(sums[r][v]), own[v] * row_scale, with_offset(load<Vec>(total), r, v)));
      }
    }
  };
  if (!offsets) return add([](Vec total, int, int) { return total; });
  const Vec own[2] = {load<Vec>(offsets), load<Vec>(offsets + kLanes)};
  add([&](Vec total, int r, int v) { return multiply_add(own[v], splat(x[r].sum), total); });
}

}  // namespace

void ByteMatrices::open(const long (&panels)[2], char* spare) {
  levels_ = spare, scales_ = reinterpret_cast<float*>(spare + num_runs_ * kLevelRunBytes);
  offsets_ = w_.groups.has_offsets() ? scales_ + num_runs_ * 2 * kPanel : nullptr;
  expand_factors(w_, {panels, 2, 0, int(num_runs_ * kRun), part_}, scales_, offsets_);
  constexpr decltype(&expand_levels<kInt8>) kByElement[] = {expand_levels<kInt8>, expand_levels<kUint4>, expand_levels<kTable>,
                                                            expand_levels<kUint5>, expand_levels<kUint6>};
  for (int p = 0; p < 2; p++) kByElement[w_.element - kInt8](w_, panels[p], num_runs_, shift_, levels_ + p * kLevelPanelBytes);
}

#if defined(ISA_NEON)

template <int kParts>
void ByteMatrices::tile_of(int num_rows, const IntegerRun* x, Lookahead ahead, float* out) const {
  constexpr int kPairs = kIntegerRows / 2, kSteps = kQuads / 2 / kParts;  // of eight depths
  const int bits = code_bits(w_.element);
  const float *scales = scales_, *offsets = kParts == 1 ? offsets_ : nullptr;
  for (const char *levels = levels_, *end = levels + num_runs_ * kLevelRunBytes; levels < end; levels += kLevelRunBytes, x += num_rows) {
    UNROLL for (int which = 0; which < 2; which++) ahead.steps(which, bits, false);
    for (int part = 0; part < kParts; part++) {
      Bits rows[kPairs][kSteps];
      UNROLL for (int pair = 0; pair < kPairs; pair++) {
        UNROLL for (int step = 0; step < kSteps; step++) {
          const int k = 8 * (part * kSteps + step);
          pin(rows[pair][step] = pair_rows(load<uint64_t>(x[2 * pair].codes + k), load<uint64_t>(x[2 * pair + 1].codes + k)));
        }
      }
      for (int first = 0; first < 2 * kPanel; first += 2 * kLanes, scales += 2 * kLanes) {
        const char* from = levels + first / kPanel * kLevelPanelBytes + first % kPanel * 4 + 2 * part * kSteps * kStepBytes;
        Ints paired[kPairs][4], sums[kIntegerRows][2];
        UNROLL for (int pair = 0; pair < kPairs; pair++) UNROLL for (int c = 0; c < 4; c++) paired[pair][c] = Ints{};
        UNROLL for (int step = 0; step < kSteps; step++) {
          UNROLL for (int c = 0; c < 4; c++) {
            const Bits columns = load<Bits>(from + (2 * step + c % 2) * kStepBytes + c / 2 * sizeof(Bits));
            UNROLL for (int pair = 0; pair < kPairs; pair++) add_matrix_product(paired[pair][c], rows[pair][step], columns);
          }
        }
        UNROLL for (int r = 0; r < kIntegerRows; r++)
          UNROLL for (int v = 0; v < 2; v++) sums[r][v] = unpaired_row(r % 2, paired[r / 2][2 * v], paired[r / 2][2 * v + 1]);
        add_part(out + first, sums, scales, offsets, x);
        if (offsets) offsets += 2 * kLanes;
      }
    }
  }
}

#elif defined(ISA_AMX)

// A part's sums are stored one turn after they are begun, and read one turn after that, so that nothing waits.
template <int kParts>
void ByteMatrices::tile_of(int num_rows, const IntegerRun* x, Lookahead ahead, float* out) const {
  constexpr int kDepth = kRun / kParts;
  const long count = num_runs_ * kParts, steps = code_bits(w_.element) / kParts;
  Ints sums[2][kIntegerRows][2];
  expose(levels_);
  for (long part = 0; part < count + 2; part++) {
    if (part >= 1 && part <= count) {
      _tile_stored(0, &sums[(part - 1) % 2][0][0], sizeof **sums);
      _tile_stored(1, &sums[(part - 1) % 2][0][1], sizeof **sums);
    }
    if (part < count) {
      const char* levels = levels_ + part / kParts * kLevelRunBytes + part % kParts * kDepth * kPanel;
      UNROLL for (int which = 0; which < 2; which++) ahead.steps(which, steps, false);
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(4, x[part / kParts * num_rows].codes + part % kParts * kDepth, sizeof(IntegerRun));
      _tile_loadd(6, levels, kStepBytes);
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, levels + kLevelPanelBytes, kStepBytes);
      _tile_dpbssd(1, 4, 7);
    }
    if (const long done = part - 2, place = done * 2 * kPanel; done >= 0)
      add_part(out, sums[done % 2], scales_ + place, kParts == 1 && offsets_ ? offsets_ + place : nullptr, x + done / kParts * num_rows);
  }
}

#else

// Half a tile at a time, so that the totals stay in registers.
template <int kParts, int kRows, bool kHasOffsets>
__attribute__((noinline)) void ByteMatrices::half_tile(long stride, const IntegerRun* x, Lookahead ahead, float* out) const {
  const int bits = code_bits(w_.element);
  const float *scales = scales_, *offsets = offsets_;
  Vec totals[kRows][2];
  UNROLL for (int r = 0; r < kRows; r++) totals[r][0] = totals[r][1] = Vec{};
  for (const char *levels = levels_, *end = levels + num_runs_ * kLevelRunBytes; levels < end; levels += kLevelRunBytes, x += stride) {
    ahead.steps(0, bits, false);
    for_each_part<kParts>([&](auto part) __attribute__((always_inline)) {
      Ints sums[kRows][2];
      dot_quads<kFullReach, part * kQuads / kParts, kQuads / kParts>(sums, x, [&](int v, int quad) __attribute__((always_inline)) {
        return load<Bits>(levels + v * kLevelPanelBytes + quad * kStepBytes);
      });
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < 2; v++) {
          if (kHasOffsets) totals[r][v] = multiply_add(load<Vec>(offsets + v * kLanes), splat(x[r].sum), totals[r][v]);
          pin(totals[r][v] = multiply_add(to_floats(sums[r][v]), load<Vec>(scales + v * kLanes) * x[r].scale, totals[r][v]));
        }
      }
      scales += 2 * kPanel, offsets += kHasOffsets * 2 * kPanel;
    });
  }
  UNROLL for (int r = 0; r < kRows; r++) UNROLL for (int v = 0; v < 2; v++) store(opaque(out + r * 2 * kPanel + v * kLanes), totals[r][v]);
}

template <int kParts>
void ByteMatrices::tile_of(int num_rows, const IntegerRun* x, Lookahead ahead, float* out) const {
  auto run = [&](auto height) {
    for (int half = 0; half < 2; half++, x += height, out += height * 2 * kPanel, ahead.next[0] = ahead.next[1]) {
      if (kParts == 1 && offsets_) half_tile<1, height, true>(num_rows, x, ahead, out);
      else half_tile<kParts, height, false>(num_rows, x, ahead, out);
    }
  };
  if (num_rows > 10) run(std::integral_constant<int, 6>());
  else run(std::integral_constant<int, 5>());
}

#endif

void ByteMatrices::multiply(int rows, const IntegerRun* x, const Lookahead& ahead, float* out) const {
  if (kSignedLevels) std::fill_n(out, kIntegerRows * 2 * kPanel, 0.f);
  part_ == kRun ? tile_of<1>(rows, x, ahead, out) : tile_of<2>(rows, x, ahead, out);
}

#endif
