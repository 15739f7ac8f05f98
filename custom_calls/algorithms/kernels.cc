#include "algorithms/kernels.h"

#include <atomic>
#include <string_view>
#include <vector>

#if defined(SPECJAX_WITH_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace specjax {
namespace {

#if defined(SPECJAX_WITH_AMX)
// Linux lets a process use the tile registers once it has asked. Older headers lack these names.
bool amx_granted() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Best first.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#if defined(SPECJAX_X86)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
#if defined(SPECJAX_WITH_AMX)
    if (amx_granted()) sets.push_back(&kAmx);
#endif
    sets.push_back(&kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

std::atomic<const Kernels*> chosen{supported().front()};

}  // namespace

const Kernels& kernels() { return *chosen; }

void* thread_scratch(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = bytes / sizeof(Line) + 1;
  if (lines.size() < needed) lines.resize(needed);
  return lines.data();
}

#pragma GCC visibility push(default)
extern "C" const char* specjax_instruction_set() { return kernels().name; }

extern "C" bool specjax_use_instruction_set(const char* name) {
  for (const Kernels* set : supported()) {
    if (std::string_view(name) != set->name) continue;
    chosen = set;
    return true;
  }
  return false;
}
#pragma GCC visibility pop

}  // namespace specjax
