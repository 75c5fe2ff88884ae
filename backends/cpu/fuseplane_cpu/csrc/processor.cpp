// Which instruction sets this processor and its operating system can run. Python asks the portable library.
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "team.h"

namespace {

#if defined(__x86_64__)
// Linux kills a process that touches AMX's tiles without having asked. It refuses before version 5.16.
bool request_tiles() {
#if defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#if defined(ISA_AMX) && !defined(INTRINSICS_HEADER)
// The process that loads these kernels may not be the one that chose them.
[[maybe_unused]] const bool has_tiles = request_tiles();
#endif

// Clang 14's __builtin_cpu_supports knows neither AVX-VNNI nor AMX.
struct Leaf7 {
  explicit Leaf7(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};
#endif

}  // namespace

// `isa` is a name in build.py. On Apple's processors, library.py asks sysctl instead.
EXPORT int can_run(const char* isa) {
  auto is = [isa](const char* name) { return !std::strcmp(isa, name); };
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni"), bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  constexpr unsigned kAvxVnni = 1 << 4, kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, -TILE and -INT8
  if (is("avx2")) return avx2;
  if (is("avx_vnni")) return avx2 && Leaf7(1).eax & kAvxVnni;
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return vnni;
  if (is("avx512_bf16")) return bf16;
  if (is("amx")) return bf16 && (Leaf7(0).edx & kAmx) == kAmx && request_tiles();
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20, kMatrices = 1 << 13 | 1 << 14;  // I8MM and BF16
  const bool dotprod = getauxval(AT_HWCAP) & kDotProduct;
  if (is("neon_dotprod")) return dotprod;
  if (is("neon_bf16")) return dotprod && (getauxval(AT_HWCAP2) & kMatrices) == kMatrices;
#endif
  return is("portable");
}
