// Compiled once for each instruction set. Everything that it includes has internal linkage, so
// that the linker cannot hand one set's code to a CPU that only runs another's.
#include "algorithms/simd/attention.h"
#include "algorithms/simd/delta_net.h"
#include "algorithms/simd/formats/registry.h"
#include "algorithms/simd/linear.h"
#include "algorithms/simd/ranking.h"
#if defined(SPECJAX_AVX512)
#include "algorithms/simd/small_tree.h"
#endif

namespace specjax {

#if defined(SPECJAX_AVX512)
const Kernels SPECJAX_KERNEL_SET = {kFormats, attention, add_normed, delta_net, argmax, top_k, small_tree};
#else
const Kernels SPECJAX_KERNEL_SET = {kFormats, attention, add_normed, delta_net, argmax, top_k, nullptr};
#endif

}  // namespace specjax
