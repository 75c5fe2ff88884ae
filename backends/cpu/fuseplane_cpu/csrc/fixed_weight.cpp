// Converting a weight's bfloat16 panels to fixed point, in place and without loss.
#include <utility>

#include "fixed_bound.h"
#include "team.h"

namespace {

constexpr float kUnfit = INFINITY;
constexpr long kWeightsPerCorrection = 8;  // at least; as in weights.py

struct SquaresArguments {
  Matrix source;  // bfloat16
  int64_t num_rows, width, rows_per_sum;
  Matrix sums;  // zeroed, and padded to whole runs
};

struct ConvertArguments {
  Weight weight;
  int64_t expert;
  const float* inverse_balance;
  Correction* corrections;
  std::atomic<int64_t>* num_corrections;
};

// Writes the codes and units of kLanes columns of a panel, and their sizes. Returns the bulk that they need of a row.
float encode_columns(const ConvertArguments& a, long panel, int first, char* codes, float* sizes) {
  const long width = a.weight.in_features, depth = a.weight.depth<BFloat16>();
  const char* from = a.weight.panel<BFloat16>(panel) + 4 * first;
  auto read = [=, inverse = a.inverse_balance](long k) {
    const Bits pair = load<Bits>(from + k / 2 * kStepBytes);
    return std::pair{(Vec)(pair << 16) * inverse[k], (Vec)(pair & kUpperHalves) * inverse[k + 1]};
  };
  Vec peak = {}, longest = {}, total = {};
  for (long start = 0; start < depth; start += kFixedGroup) {
    Vec squares = {};
    for (long k = start; k < std::min(depth, start + kFixedGroup); k += 2) {
      __builtin_prefetch(from + k / 2 * kStepBytes + 2048, 0, 2);
      const auto [even, odd] = read(k);
      squares += even * even + odd * odd, peak = vmax(peak, vmax(even * even, odd * odd));
    }
    longest = vmax(longest, squares), total += squares;
  }
  float* units = a.weight.units() + panel * kPanel + first;
  for (int lane = 0; lane < kLanes; lane++) {
    if (!is_in_range(total[lane])) return kUnfit;
    units[lane] = unit_for(std::max(longest[lane] / (kWeightRoom * kWeightRoom), peak[lane]));
    sizes[lane] = std::sqrt(std::max(total[lane] / width, full_square(width) * units[lane] * units[lane]));
  }
  const Vec inverse = 1 / load<Vec>(units), level = load<Vec>(sizes) * kSolidLevel, full = level * level;
  Vec filled = {};
  for (long k = 0; k < depth; k += 2) {
    const auto [even, odd] = read(k);
    filled += vmin(even * even, full) + vmin(odd * odd, full);
    store(codes + 4 * first + k / 2 * kStepBytes, ((Bits)count_units(even, inverse) & 0xffff) | (Bits)count_units(odd, inverse) << 16);
  }
  return bulk_needed(lane_max(1 - filled / full / float(width)));
}

// One panel's conversion, held in a thread's own memory until its twin has passed too.
class Draft {
 public:
  static long bytes(const Weight& w) { return 5 * w.panel_bytes<BFloat16>(); }

  Draft(const ConvertArguments& a, char* memory)
      : a_(a),
        count_(a.weight.depth<BFloat16>() * kPanel),
        codes_(memory),
        decoded_(reinterpret_cast<uint16_t*>(memory) + count_),
        quads_(reinterpret_cast<int32_t*>(decoded_ + count_)),
        corrections_(reinterpret_cast<Correction*>(quads_ + count_ / 4)) {}

  // Returns the bulk that the panel needs.
  float encode(long panel) {
    float sizes[kPanel], needed = 0;
    for (int first = 0; first < kPanel; first += kLanes) needed = std::max(needed, encode_columns(a_, panel, first, codes_, sizes + first));
    if (needed > kFullBulk) return kUnfit;
    log_sizes_ = 0;
    for (float size : sizes) log_sizes_ += rough_log(size);
    decode_fixed(a_.weight, panel, codes_, decoded_);
    find_corrections(reinterpret_cast<const uint16_t*>(a_.weight.panel<BFloat16>(panel)));
    return num_corrections_ <= count_ / kWeightsPerCorrection ? needed : kUnfit;
  }

  void commit(long panel, float needed) const {
    Correction* kept = a_.corrections + a_.num_corrections->fetch_add(num_corrections_, std::memory_order_relaxed);
    std::memcpy(kept, corrections_, num_corrections_ * sizeof *kept);
    std::memcpy(a_.weight.panel<BFloat16>(panel), codes_, count_ * sizeof(int16_t));
    a_.weight.fixed_panel(panel) = {kept, num_corrections_, needed, log_sizes_};
  }

 private:
  // About one weight in 40 differs, at random. So each candidate is written, and kept by a count instead of a branch.
  void find_corrections(const uint16_t* exact) {
    const uint16_t* decoded = decoded_;
    int32_t *const quads = quads_, *end = quads;
    for (long place = 0, count = count_; place < count; place += 16) {
      UNROLL for (int i = 0; i < 16; i += 4) *end = place + i, end += load<uint64_t>(exact + place + i) != load<uint64_t>(decoded + place + i);
    }
    Correction* next = corrections_;
    long last = 0;
    for (const int32_t* quad = quads; quad < end; quad++) {
      const long first = *quad;
      for (; first + 3 - last > UINT8_MAX; last += UINT8_MAX - 3) *next++ = {UINT8_MAX - 3, exact[last + UINT8_MAX - 3]};
      UNROLL for (int i = 0; i < 4; i++) {
        const long gap = first + i - last, differs = exact[first + i] != decoded[first + i];
        *next = {uint8_t(gap), exact[first + i]};
        next += differs, last += gap & -differs;
      }
    }
    num_corrections_ = next - corrections_;
  }

  const ConvertArguments& a_;
  const long count_;  // of weights
  char* codes_;
  uint16_t* decoded_;
  int32_t* quads_;  // where the runs of four that differ begin
  Correction* corrections_;
  int32_t num_corrections_ = 0, log_sizes_ = 0;
};

}  // namespace

// Each row is first scaled to a length of 1, so that a few large ones do not decide the sums.
EXPORT void sum_squares(const SquaresArguments& a, Worker& worker) {
  worker.for_each(ceil_div(a.num_rows, a.rows_per_sum), [&](long task) {
    float* sums = a.sums.row<Float32>(task);
    for (long row = task * a.rows_per_sum, width = a.width; row < std::min((task + 1) * a.rows_per_sum, a.num_rows); row++) {
      const uint16_t* from = a.source.row<BFloat16>(row);
      auto square = [=](long k) {
        const Vec v = read_some<BFloat16>(from + k, width - k);
        return v * v;
      };
      Vec total = {};
      for (long k = 0; k < width; k += kLanes) total += square(k);
      const float inverse = 1 / lane_sum(total);
      if (!(inverse > 0 && inverse < INFINITY)) continue;
      for (long k = 0; k < width; k += kLanes) store(sums + k, multiply_add(square(k), splat(inverse), load<Vec>(sums + k)));
    }
  });
}

EXPORT void convert_to_fixed(const ConvertArguments& a, Worker& worker) {
  const long num_pairs = a.weight.num_pairs(), bytes = Draft::bytes(a.weight);
  char* memory = worker.scratch(2 * bytes);
  Draft own(a, memory), twin(a, memory + bytes);
  worker.for_each(num_pairs, [&](long pair) {
    const long panel = 2 * a.expert * num_pairs + pair;
    const float needed = std::max(own.encode(panel), twin.encode(panel + num_pairs));
    if (needed != kUnfit) own.commit(panel, needed), twin.commit(panel + num_pairs, needed);
  });
}
