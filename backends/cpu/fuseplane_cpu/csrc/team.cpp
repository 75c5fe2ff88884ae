// The library's entry points that are not kernels.
#include "team.h"

#include <sched.h>
#include <unistd.h>

#include <vector>

namespace {

// After about 20 microseconds of spinning, whoever is awaited may have lost its core and want this one. After some
// tens of milliseconds, it is not coming soon.
constexpr long kSpins = 1000, kYields = 100000;

int current_processor() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

struct Instruction {
  void (*kernel)(const void* arguments, Worker& worker);
  const void* arguments;
};

// PyTorch's own OpenMP runtime. Borrowing its threads leaves one pool in the process, so none can fight another.
struct Threads {
  void (*parallel)(void (*body)(void*), void* data, unsigned count, unsigned flags);
  int (*index)();
  int (*count)();
  int64_t wanted;
};

struct Job {
  const Instruction* instructions;
  int64_t length;
  const Threads* threads;  // null on one thread
  Team team;
};

void work(void* data) {
  Job& job = *static_cast<Job*>(data);
  Worker worker(job.team, job.threads ? job.threads->index() : 0, job.threads ? job.threads->count() : 1);
  for (int64_t i = 0; i < job.length; i++) {
    if (i) worker.barrier();
    job.instructions[i].kernel(job.instructions[i].arguments, worker);
  }
}

}  // namespace

void wait_a_little(long spins) {
  if (spins >= kYields) return (void)usleep(100);
  if (spins >= kSpins) return (void)sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // about as long as x86's pause; `yield` takes no time
#endif
}

bool Worker::shares_processor() const {
  const int own = team_.cursors[index].processor.load(std::memory_order_relaxed);
  for (int other = 0; own >= 0 && other < count; other++)
    if (other != index && team_.cursors[other].processor.load(std::memory_order_relaxed) == own) return true;
  return false;
}

void Worker::barrier() {
  int next = ++phase_;
  std::atomic<int>& seen = team_.cursors[index].processor;
  if (const int own = current_processor(); own != seen.load(std::memory_order_relaxed)) seen.store(own, std::memory_order_relaxed);
  team_.cursors[index].taken[next & 1].store(0, std::memory_order_relaxed);
  if (team_.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
    team_.arrived.store(0, std::memory_order_relaxed);
    team_.phase.store(next, std::memory_order_release);
    return;
  }
  // A thread that waits for this very processor cannot arrive while this one spins.
  for (long spins = shares_processor() ? kSpins : 0; team_.phase.load(std::memory_order_acquire) != next; spins++) wait_a_little(spins);
}

char* Worker::scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (const size_t wanted = (bytes + 1024) / sizeof(Line) + 1; lines.size() < wanted) lines = std::vector<Line>(wanted);
  return reinterpret_cast<char*>(lines.data());
}

EXPORT void run(const Instruction* instructions, int64_t length, const Threads* threads) {
  std::vector<Cursor> cursors(threads->wanted);
  Job job{instructions, length, threads->wanted > 1 ? threads : nullptr, {cursors.data()}};
  if (job.threads) threads->parallel(work, &job, threads->wanted, 0);
  else work(&job);
}

EXPORT const char* source_digest() { return SOURCE_DIGEST; }
