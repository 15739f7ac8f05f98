// Every weight format that the CPU kernels multiply. A new one is included and listed here.
#pragma once

#include "algorithms/simd/formats/compressed.h"
#include "algorithms/simd/formats/panels.h"

namespace specjax {
namespace {

constexpr WeightFormat kFormats[] = {kPanelsFormat, kCompressedFormat, {}};

}  // namespace
}  // namespace specjax
