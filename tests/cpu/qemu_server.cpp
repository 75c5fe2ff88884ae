// Runs under QEMU, and calls a library's functions on the memory of the test process (see support/qemu.py).
//
// Pointers keep their values. A page is mapped here, from a file that both processes share, when it is first touched.
// Arguments: the library, and that file's descriptor. Requests come on standard input.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace {

constexpr uint64_t kPage = 4096;
enum Reply : uint64_t { kDone, kWantsPage };

int shared_file;
std::mutex faults;
std::set<uint64_t> borrowed;
thread_local int thread_index;
int thread_count;

void reply(Reply kind, uint64_t value) {
  const uint64_t words[] = {kind, value};
  if (write(1, words, sizeof words) != sizeof words) _exit(1);
}

template <class T>
T receive() {
  T value;
  if (read(0, &value, sizeof value) != sizeof value) _exit(0);
  return value;
}

void borrow_page(int, siginfo_t* fault, void*) {
  const std::lock_guard<std::mutex> lock(faults);
  const uint64_t page = reinterpret_cast<uint64_t>(fault->si_addr) / kPage * kPage;
  if (!borrowed.insert(page).second) return;  // another thread was first
  reply(kWantsPage, page);
  const int flags = MAP_SHARED | MAP_FIXED;
  if (mmap(reinterpret_cast<void*>(page), kPage, PROT_READ | PROT_WRITE, flags, shared_file, receive<uint64_t>()) == MAP_FAILED) _exit(1);
}

void parallel(void (*body)(void*), void* data, unsigned count, unsigned) {
  thread_count = count;
  std::vector<std::thread> others;
  for (unsigned index = 1; index < count; index++) others.emplace_back([=] { thread_index = index, body(data); });
  body(data);
  for (std::thread& other : others) other.join();
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  shared_file = std::atoi(arguments[2]);
  struct sigaction action = {};
  action.sa_sigaction = borrow_page, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  for (;;) {
    struct Message {
      uint64_t function, first, second, num_threads;  // without a function, `first` is the name of one to find
    };
    const Message m = receive<Message>();
    struct {  // as in team.cpp
      decltype(&parallel) run;
      int (*index)(), (*count)();
      uint64_t wanted;
    } threads = {parallel, [] { return thread_index; }, [] { return thread_count; }, m.num_threads};
    auto function = reinterpret_cast<int (*)(uint64_t, uint64_t, void*)>(m.function);
    const uint64_t result = function ? function(m.first, m.second, &threads) : uint64_t(dlsym(library, reinterpret_cast<char*>(m.first)));
    for (uint64_t page : borrowed) munmap(reinterpret_cast<void*>(page), kPage);
    borrowed.clear();
    reply(kDone, result);
  }
}
