// Collectives between the processes of one host, through a segment that all of them map.
//
// Each rank has a counter and two buffers. In a round it fills one buffer, raises its counter, waits for the others'
// counters, and reads everyone's buffer. It comes back to that buffer two rounds later, by when the others have raised
// their counters again, and so have finished reading it.
#include "formats.h"
#include "team.h"

namespace {

constexpr long kCounterBytes = 128;

struct Exchange {
  char* segment;  // every counter, then every buffer
  int64_t rank, size, buffer_bytes;

  std::atomic<int64_t>& counter(long owner) const { return *reinterpret_cast<std::atomic<int64_t>*>(segment + owner * kCounterBytes); }
  char* buffer(long owner, long round) const { return segment + size * kCounterBytes + (2 * owner + round % 2) * buffer_bytes; }
};

struct CollectiveArguments {
  const int32_t* num_rows;
  Exchange exchange;
  Matrix x, out;
  int64_t width, format;  // of the widest rank's `x`
  const int32_t* widths;  // of each rank's; null if all are alike
  Matrix residual, normed;  // either's data may be null
  Norm norm;
};

// Calls read(row, source) for each row, where source(rank) is that rank's copy of the row.
template <class F, class Read>
void exchange_rows(const CollectiveArguments& a, Worker& worker, Read read) {
  const Exchange& e = a.exchange;
  const long row_bytes = round_up(a.width * sizeof(Stored<F>), 64), rows_at_once = e.buffer_bytes / row_bytes;
  const long own_width = a.widths ? a.widths[e.rank] : a.width;
  long round = e.counter(e.rank).load(std::memory_order_relaxed);
  for (long first = 0; first < *a.num_rows; first += rows_at_once) {
    const long count = std::min(rows_at_once, *a.num_rows - first);
    round++;
    auto place = [&](long owner, long row) { return reinterpret_cast<Stored<F>*>(e.buffer(owner, round) + row * row_bytes); };
    if (first) worker.barrier();
    worker.for_each(count, [&](long row) { std::copy_n(a.x.row<F>(first + row), own_width, place(e.rank, row)); });
    worker.barrier();
    if (worker.index == 0) e.counter(e.rank).store(round, std::memory_order_release);
    for (long other = 0; other < e.size; other++)
      for (long spins = 0; e.counter(other).load(std::memory_order_acquire) < round; spins++) wait_a_little(spins);
    worker.for_each(count, [&](long row) { read(first + row, [&](long owner) { return place(owner, row); }); });
  }
}

}  // namespace

// Every rank sums in the order of the ranks, so all get the same bits.
EXPORT void all_reduce(const CollectiveArguments& a, Worker& worker) {
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    exchange_rows<F>(a, worker, [&](long row, auto source) {
      Stored<F>* total = a.out.row<F>(row);
      for (long i = 0; i < a.width; i += kLanes) {
        Vec sum = {};
        for (long owner = 0; owner < a.exchange.size; owner++) sum += read_some<F>(source(owner) + i, a.width - i);
        if (a.residual.data) sum = F::round(sum) + read_some<F>(a.residual.row<F>(row) + i, a.width - i);
        write_some<F>(total + i, a.width - i, sum);
      }
      if (!a.normed.data) return;
      const RowReader<F> read(total, a.width, a.norm);
      for (long i = 0; i < a.width; i += kLanes) write_some<F>(a.normed.row<F>(row) + i, a.width - i, read(i));
    });
  });
}

EXPORT void gather_columns(const CollectiveArguments& a, Worker& worker) {
  with_format(a.format, [&](auto format) {
    using F = decltype(format);
    exchange_rows<F>(a, worker, [&](long row, auto source) {
      Stored<F>* to = a.out.row<F>(row);
      for (long owner = 0; owner < a.exchange.size; owner++) to = std::copy_n(source(owner), a.widths[owner], to);
    });
  });
}
