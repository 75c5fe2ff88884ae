// Causal attention on the pages.
//
// A context is cut at multiples of kChunk. Each chunk gives a softmax of its own, and the chunks are merged in order.
// A prompt's chunks run in turn on one thread and a decoding sequence's on several, with the same bits either way.
// A task's rows are the query heads of one KV head, for a run of tokens, so keys and values are read once for all.
// In sparse attention a task is one token, and its list of positions takes the place of its context.
#include "chunk.h"
#include "schedule.h"
#include "team.h"

namespace {

constexpr int kTaskRows = 96;

struct AttentionArguments {
  const Schedule* schedule;
  Matrix query, out;
  Pages pages;
  int64_t num_heads, window;  // 0: none
  double scale, softcap;  // 0: no cap
  const float* sinks;  // may be null
  Matrix indices;  // null unless the schedule is sparse
};

// A softmax over part of a context: `total` and `mixed` are relative to 2 ^ `peak`.
struct Partial {
  static constexpr int kHeader = 16;
  static long size(long value_size) { return kHeader + round_up(value_size, 2 * kPanel); }

  float* data;
  float& peak() const { return data[0]; }
  float& total() const { return data[1]; }
  float* mixed() const { return data + kHeader; }

  void clear() const { peak() = -INFINITY, total() = 0; }

  void merge(Partial other, long value_size) const {
    if (other.total() == 0) return;
    if (total() == 0) return (void)std::memcpy(data, other.data, size(value_size) * sizeof(float));
    const float top = std::max(peak(), other.peak());
    const Vec own = exp2(splat(peak() - top)), added = exp2(splat(other.peak() - top));
    for (long d = 0; d < value_size; d += kLanes)
      store(mixed() + d, multiply_add(load<Vec>(mixed() + d), own, load<Vec>(other.mixed() + d) * added));
    total() = total() * own[0] + other.total() * added[0];
    peak() = top;
  }
};

template <class F>
class Attender {
 public:
  Attender(const AttentionArguments& a, Worker& worker)
      : a_(a),
        size_(a.pages.head_size),
        value_size_(a.pages.value_size()),
        group_(a.num_heads / a.pages.num_kv_heads),
        stride_(Partial::size(value_size_)),
        chunk_(a.pages) {
    const long rows = std::max<long>(kTaskRows, group_), floats = (rows + kTileRows) * stride_ + rows * round_up(size_, kRun);
    running_ = reinterpret_cast<float*>(worker.scratch(floats * sizeof(float) + chunk_.spare_bytes()));
    fresh_ = running_ + rows * stride_;
    queries_ = reinterpret_cast<Operand<F>*>(fresh_ + kTileRows * stride_);
    chunk_.use_spare(running_ + floats);
  }

  // `next` is the task that this thread will most likely take after this one.
  void run(const Piece& piece, long head, const Piece& next, long next_head) {
    piece_ = piece, head_ = head;
    note_upcoming(next, next_head);
    const int rows = piece.num_tokens * group_, tiles = ceil_div(rows, kTileRows);
    const int context = piece.first_position + piece.num_tokens, num_chunks = ceil_div(context, kChunk);
    for (int t = 0; t < tiles; t++) prepare_queries(part_start(rows, tiles, t), part_start(rows, tiles, t + 1));
    for (int row = 0; row < rows; row++) running(row).clear();
    const int32_t* table = a_.schedule->block_tables + piece.sequence * a_.schedule->table_width;
    const int32_t* indices = a_.indices.data ? reinterpret_cast<const int32_t*>(a_.indices.row<Float32>(piece.first_token)) : nullptr;
    const int first = std::max(oldest(0) / kChunk, piece.slot < 0 ? 0 : piece.chunk);
    for (int chunk = first; chunk < (piece.slot < 0 ? num_chunks : piece.chunk + 1); chunk++) {
      chunk_.open(table, head, chunk * kChunk, std::min(kChunk, context - chunk * kChunk), indices);
      for (int t = 0; t < tiles; t++)
        attend(part_start(rows, tiles, t), part_start(rows, tiles, t + 1), chunk * kChunk, t == 0);
    }
    if (piece.slot >= 0 && !gather_chunks(num_chunks)) return;
    for (int row = 0; row < rows; row++) finish(row);
  }

 private:
  Partial running(int row) const { return {running_ + row * stride_}; }
  int position(int row) const { return piece_.first_position + row / group_; }
  int oldest(int row) const { return a_.window ? std::max<long>(0, position(row) + 1 - a_.window) : 0; }
  int query_head(int row) const { return head_ * group_ + row % group_; }
  Operand<F>* queries(int row) const { return queries_ + row * round_up(size_, kRun); }
  Stored<F>* head_in(const Matrix& matrix, int row, int size) const {
    return matrix.row<F>(piece_.first_token + row / group_) + query_head(row) * size;
  }

  // A decoding task is over in a microsecond, so its first pages are fetched while the one before mixes its values.
  void note_upcoming(const Piece& next, long head) {
    const int shift = __builtin_ctz(a_.pages.block_size), first = next.chunk * kChunk >> shift;
    const int32_t* table = a_.schedule->block_tables + next.sequence * a_.schedule->table_width;
    for (int p = 0; p < kUpcoming; p++) upcoming_[p] = a_.pages.page(table[std::min(first + p, next.first_position >> shift)], head);
  }

  Lookahead upcoming(int dimension, int length, bool fetches) const {
    const int page = dimension / kPanel % kUpcoming, steps = ceil_div(length, F::kPack);
    return {{upcoming_[page], upcoming_[page + 1]}, fetches ? std::min<int>(64, int(a_.pages.page_bytes) / steps + 1) : 0};
  }

  void prepare_queries(int first, int end) {
    for (int row = first; row < end; row++) {
      const Stored<F>* query = head_in(a_.query, row, size_);
      for (int d = 0; d < size_; d += kLanes)
        F::Operand::write(queries(first) + operand_index(end - first, row - first, d), read_some<F>(query + d, size_ - d));
    }
  }

  // Rows `first` to `end` against the chunk at `start`. The first tile to meet a chunk also fetches it.
  void attend(int first, int end, int start, bool fetches) {
    const int rows = end - first, length = std::min(kChunk, position(end - 1) + 1 - start);
    // Tokens before every row's window would only add zeros.
    const int skipped = std::max(0, oldest(first) - start) / kRun * kRun;
    if (length <= skipped) return;
    for (int k = skipped; k < length; k += 2 * kPanel) {
      if (fetches) chunk_.fetch_values(k, std::min(k + 2 * kPanel, length));
      tile<F>(rows, queries(first), (long)size_, chunk_.keys(k), kRun, chunk_.next_keys(k, fetches), scores_ + k, (long)kChunk);
    }
    for (int r = 0; r < rows; r++)
      softmax(rows, r, oldest(first + r) - start, std::min(length, position(first + r) + 1 - start), length);
    const Operand<F>* weights = weights_ + operand_index(rows, 0, skipped);
    for (int d = 0, depth = length - skipped; d < value_size_; d += 2 * kPanel)
      tile<F>(rows, weights, (long)depth, chunk_.values(skipped, d), chunk_.value_span(), upcoming(d, depth, fetches), Partial{fresh_}.mixed() + d, stride_);
    for (int r = 0; r < rows; r++) running(first + r).merge({fresh_ + r * stride_}, value_size_);
  }

  // Turns a row of scores into weights, which are zero outside [low, high).
  void softmax(int rows, int r, int low, int high, int length) {
    float* scores = scores_ + r * kChunk;
    const Partial result{fresh_ + r * stride_};
    const int padded = round_up(length, kLanes);
    float scale = a_.scale * a_.pages.key_scale;
    if (a_.softcap) {
      const float slope = 2 * scale / a_.softcap;
      for (int k = 0; k < padded; k += kLanes) store(scores + k, 1 - 2 / one_plus_exp(load<Vec>(scores + k) * slope));
      scale = a_.softcap;
    }
    scale *= kLog2E;
    auto mask = [&](int k) {
      const Ints at = lane_numbers() + k;
      store(scores + k, ((at >= low) & (at < high)) ? load<Vec>(scores + k) : splat(-INFINITY));
    };
    for (int k = 0; k < std::min(low, padded); k += kLanes) mask(k);
    for (int k = std::max(high, 0) / kLanes * kLanes; k < padded; k += kLanes) mask(k);
    Vec top = splat(-INFINITY), total = {};
    for (int k = 0; k < padded; k += kLanes) top = vmax(top, load<Vec>(scores + k));
    const float peak = std::max(low, 0) < high ? lane_max(top) * scale : 0;
    constexpr bool kRough = std::is_same_v<F, BFloat16>;
    for (int k = 0; k < padded; k += kLanes) {
      const Vec weight = exp2<kRough>(multiply_add(load<Vec>(scores + k), splat(scale), splat(-peak)));
      total += weight;
      F::Operand::write(weights_ + operand_index(rows, r, k), weight);
    }
    result.peak() = peak, result.total() = lane_sum(total);
  }

  // Leaves this chunk's result in its slot. The last chunk to arrive merges them all, and returns true.
  bool gather_chunks(int num_chunks) {
    const Schedule& schedule = *a_.schedule;
    auto slot = [&](int chunk, int row) { return schedule.partials + ((piece_.slot + chunk) * a_.num_heads + query_head(row)) * stride_; };
    for (int row = 0; row < group_; row++) std::copy_n(running(row).data, stride_, slot(piece_.chunk, row));
    std::atomic<int32_t>& arrived = schedule.arrivals[piece_.slot * a_.pages.num_kv_heads + head_];
    if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < num_chunks) return false;
    arrived.store(0, std::memory_order_relaxed);
    for (int row = 0; row < group_; row++) {
      running(row).clear();
      for (int chunk = 0; chunk < num_chunks; chunk++) running(row).merge({slot(chunk, row)}, value_size_);
    }
    return true;
  }

  void finish(int row) {
    const Partial result = running(row);
    const float sink = a_.sinks ? std::exp2(a_.sinks[query_head(row)] * kLog2E - result.peak()) : 0;
    const float inverse = float(a_.pages.latent_size ? a_.pages.key_scale : a_.pages.value_scale) / (result.total() + sink);
    Stored<F>* out = head_in(a_.out, row, value_size_);
    for (int d = 0; d < value_size_; d += kLanes) write_some<F>(out + d, value_size_ - d, load<Vec>(result.mixed() + d) * inverse);
  }

  const AttentionArguments& a_;
  const int size_, value_size_, group_;
  const long stride_;
  Chunk<F> chunk_;
  Piece piece_;
  long head_;
  static constexpr int kUpcoming = 4;
  const char* upcoming_[kUpcoming];
  float *running_, *fresh_;  // Partials: one for each of the task's rows, and one for each of the tile's
  Operand<F>* queries_;
  alignas(64) float scores_[kTileRows * kChunk];
  alignas(64) Operand<F> weights_[kTileRows * kChunk];
};

}  // namespace

// There are at most as many pieces as tokens and slots together.
EXPORT void schedule_attention(Schedule& schedule, int64_t num_sequences) {
  const int run = schedule.top_k ? 1 : std::max<int>(1, kTaskRows / schedule.queries_per_key);
  auto capped = [&](int position) { return schedule.top_k ? std::min<int>(position, schedule.top_k - 1) : position; };
  Piece* piece = schedule.pieces;
  for (int sequence = 0, slot = 0; sequence < num_sequences; sequence++) {
    const int start = schedule.query_starts[sequence], count = schedule.query_starts[sequence + 1] - start;
    const int context = schedule.context_lens[sequence], num_chunks = ceil_div(capped(context - 1) + 1, kChunk);
    if (count == 1 && num_chunks > 1 && slot + num_chunks <= schedule.num_slots) {
      for (int chunk = 0; chunk < num_chunks; chunk++) *piece++ = {sequence, start, 1, capped(context - 1), chunk, slot};
      slot += num_chunks;
      continue;
    }
    // The latest tokens have the most to read. They go first, which leaves small tasks to even out the threads.
    for (int end = count; end > 0; end -= run) {
      const int first = std::max(0, end - run);
      *piece++ = {sequence, start + first, end - first, capped(context - count + first), 0, -1};
    }
  }
  schedule.num_pieces = piece - schedule.pieces, schedule.num_sequences = num_sequences;
}

EXPORT void attention(const AttentionArguments& a, Worker& worker) {
  with_format(a.pages.format, [&](auto format) {
    Attender<decltype(format)> attender(a, worker);
    const long heads = a.pages.num_kv_heads, num_tasks = a.schedule->num_pieces * heads;
    worker.for_each(num_tasks, [&](long task) {
      const long next = std::min(task + 1, num_tasks - 1);
      attender.run(a.schedule->pieces[task / heads], task % heads, a.schedule->pieces[next / heads], next % heads);
    });
  });
}
