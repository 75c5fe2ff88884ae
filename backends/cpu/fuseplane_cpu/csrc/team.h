// The threads that run a list of instructions together, with a barrier after each.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct alignas(128) Cursor {
  std::atomic<long> taken[2];  // by the parity of the phase, so that one can be reset while the other is in use
  alignas(64) std::atomic<int> processor{-1};  // where its thread was last seen
};

struct Team {
  Cursor* cursors;
  alignas(128) std::atomic<int> arrived{0};
  alignas(128) std::atomic<int> phase{0};
};

// One turn of a loop that waits for another thread or process, and has made `spins` turns so far.
void wait_a_little(long spins);

class Worker {
 public:
  Worker(Team& team, int index, int count) : index(index), count(count), team_(team) {}

  // Runs each task on one thread. A thread takes its own share in order, then helps with the others', so that it
  // streams through memory and yet a slow neighbour holds nobody up. At most once between barriers.
  template <class Body>
  void for_each(long num_tasks, Body body) {
    for (int turn = 0; turn < count; turn++) {
      int owner = (index + turn) % count;
      long first = share_start(num_tasks, owner), size = share_start(num_tasks, owner + 1) - first;
      std::atomic<long>& taken = team_.cursors[owner].taken[phase_ & 1];
      for (long left; (left = size - taken.load(std::memory_order_relaxed)) > 0;) {
        // An atomic step waits for every load in flight, so tasks are taken in runs, which shorten towards the end.
        const long run = left / (2 * count) + 1, start = taken.fetch_add(run, std::memory_order_relaxed);
        for (long task = start; task < start + run && task < size; task++) body(first + task);
      }
    }
  }

  long share_start(long num_tasks, int owner) const { return (num_tasks * owner + count - 1) / count; }

  void barrier();

  // This thread's own memory, aligned to a cache line. It lasts until the next call, and can be read 1 KiB past its end.
  char* scratch(size_t bytes);

  const int index, count;

 private:
  bool shares_processor() const;

  Team& team_;
  int phase_ = 0;
};
