#include "algorithms/kernels.h"

#include <atomic>
#include <string_view>
#include <vector>

#if defined(SPECJAX_WITH_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(SPECJAX_WITH_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace specjax {
namespace {

#if defined(SPECJAX_WITH_AMX)
// Linux lets a process use the tile registers once it has asked. Older headers lack these names.
bool amx_granted() {
  constexpr unsigned kNeeded = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, tiles and int8
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kNeeded) == kNeeded &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

#if defined(SPECJAX_WITH_NEON)
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)  // as every Arm Mac has
  return true;
#else
  return false;
#endif
}
#endif

struct InstructionSet {
  const char* name;
  const Kernels& floats;
  const QuantizedKernels& quantized;
};

// Best first.
std::vector<InstructionSet> find_supported() {
  std::vector<InstructionSet> sets;
#if defined(SPECJAX_X86)
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA also converts float16.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) {
#if defined(SPECJAX_WITH_AMX)
      if (amx_granted()) sets.push_back({"amx", kAmx, kAmxQuantized});
#endif
      sets.push_back({"avx512", kAvx512, kVnniQuantized});
    }
    sets.push_back({"vnni", kVnni, kVnniQuantized});
  }
  if (avx2) sets.push_back({"avx2", kAvx2, kAvx2Quantized});
#elif defined(SPECJAX_WITH_NEON)
  if (has_dot_product()) sets.push_back({"neon", kPortable, kNeonQuantized});
#endif
  sets.push_back({"portable", kPortable, kPortableQuantized});
  return sets;
}

const std::vector<InstructionSet> supported = find_supported();
std::atomic<const InstructionSet*> chosen{supported.data()};

}  // namespace

const Kernels& kernels() { return chosen.load()->floats; }
const QuantizedKernels& quantized_kernels() { return chosen.load()->quantized; }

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
extern "C" const char* specjax_instruction_set() { return chosen.load()->name; }

extern "C" bool specjax_use_instruction_set(const char* name) {
  for (const InstructionSet& set : supported) {
    if (std::string_view(name) != set.name) continue;
    chosen = &set;
    return true;
  }
  return false;
}
#pragma GCC visibility pop

}  // namespace specjax
