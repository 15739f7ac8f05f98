// Compiled once for each instruction set, like ../kernel_set.cc. The two are apart because a CPU
// may have integer dot products and no bfloat16 ones.
#include "algorithms/simd/quantized/tiles.h"
#if defined(SPECJAX_AMX)
#include "algorithms/simd/quantized/amx.h"
#endif

namespace specjax {
namespace {

template <typename Type>
int64_t rounded_bytes(int64_t inputs) {
  return ceil_div(inputs, kChunk * kBlock) * kChunk * sizeof(Activations<Type>);
}

template <typename Type>
void read_column(const char* strip, int64_t inputs, int column, float* out) {
  const int lane = column % kLanes, first = column - lane;
  for (const float* end = out + inputs; out != end; strip += kStrip * Type::kBytes) {
    const Type weights(strip);
    for (int j = 0; j < Type::kBlocks; ++j) {
      for (int step = 0; step < kBlock / 4; ++step) {
        const uint32_t word = weights.codes(j, step, first)[lane];
        const float scale = weights.scale(j, step * Type::kScales / 8, first)[lane];
        const float minimum = Type::kMinimum ? weights.minimum(j, first)[lane] : 0;
        for (int byte = 0; byte < 4; ++byte) {
          *out++ = scale * int8_t((word >> 8 * byte) - Type::kZero) + minimum;
        }
      }
    }
  }
}

template <typename Type, bool Amx>
constexpr BlockKernels quantized(const char* name) {
  auto multiply = multiply_strip<Type>;
#if defined(SPECJAX_AMX)
  if (Amx) multiply = multiply_with_amx<Type>;
#endif
  return {name, Type::kBlocks * kBlock, Type::kBytes, rounded_bytes<typename Type::Kind>,
          quantize_row<typename Type::Kind>, multiply, read_column<Type>};
}

// An unquantized part, such as a small gate beside quantized projections: [input][kStrip].
template <typename Element>
void multiply_floats(const Linear& a, const char* strip, const void*, float* sums) {
  const auto* weights = reinterpret_cast<const Element*>(strip);
  for (int64_t row = 0; row < a.row_count; ++row, sums += kStrip) {
    const float* x = a.x + a.rows[row] * a.inputs;
    const float scale = a.norm ? inverse_rms(x, a.inputs, a.epsilon) : 1;
    Vec held[kStrip / kLanes] = {};
    for (int64_t i = 0; i < a.inputs; ++i) {
      const Vec input = splat(a.norm ? x[i] * scale * a.norm[i] : x[i]);
      SPECJAX_UNROLL
      for (int v = 0; v < kStrip / kLanes; ++v) {
        held[v] = multiply_add(load(weights + i * kStrip + v * kLanes), input, held[v]);
      }
    }
    for (int v = 0; v < kStrip / kLanes; ++v) store(sums + v * kLanes, held[v]);
  }
}

template <typename Element>
void read_float_column(const char* strip, int64_t inputs, int column, float* out) {
  const auto* weights = reinterpret_cast<const Element*>(strip) + column;
  for (int64_t i = 0; i < inputs; ++i) out[i] = load(weights + i * kStrip, 1)[0];
}

template <typename Element>
constexpr BlockKernels floats(const char* name) {
  return {name, 1, sizeof(Element), nullptr, nullptr, multiply_floats<Element>, read_float_column<Element>};
}

template <bool Amx>
constexpr BlockKernels kTypes[] = {
    quantized<HalfScales<4, false>, Amx>("Q4_0"),
    quantized<SixBitScales<4>, Amx>("Q4_K"),
    quantized<HalfScales<8, false>, Amx>("Q8_0"),
    quantized<ByteScales, Amx>("Q6_K"),
    quantized<HalfScales<5, false>, Amx>("Q5_0"),
    quantized<SixBitScales<5>, Amx>("Q5_K"),
    quantized<HalfScales<4, true>, Amx>("Q4_1"),
    quantized<HalfScales<5, true>, Amx>("Q5_1"),
    floats<float>("F32"),
    floats<Bf16>("BF16"),
    {}};

void finish(const Linear& a, int64_t column, int64_t count, const float* sums, const float* values) {
  for (int64_t row = 0; row < a.row_count; ++row, sums += kStrip, values += kStrip) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t at = a.rows[row] * a.outputs + column + i, left = count - i;
      const auto biased = [&](const float* from, int64_t first) {
        return a.bias ? load(from + i) + load(a.bias + first + i, left) : load(from + i);
      };
      Vec v = biased(sums, column);
      if (a.gated) v = activate(v, a.gelu) * biased(values, a.outputs + column);
      if (a.residual) v += load(a.residual + at, left);
      store(a.out + at, v, left);
    }
  }
}

}  // namespace

const QuantizedKernels SPECJAX_QUANTIZED_SET = {kTypes<false>, finish};
#if defined(SPECJAX_AMX)  // It shares most of VNNI's code, which is then compiled only once.
const QuantizedKernels kAmxQuantized = {kTypes<true>, finish};
#endif

}  // namespace specjax
