// What the handlers need of a weight format. Each one is a file in simd/formats/, and has a Python
// module of the same name in specjax/_nn/formats/, which lays out its buffer.
#pragma once

#include <cstdint>

#include "algorithms/parallel.h"

namespace specjax {

// Every format stores a matrix as panels of this many output columns, one after another.
constexpr int kPanel = 32;

enum class ElementType { kOther, kU8, kBf16, kF32 };

// A matrix's buffer as XLA hands it over.
struct Matrix {
  const void* data;
  ElementType type;
  int64_t rank, shape[4];  // shape[0] counts panels, and axes past the rank are -1
};

// out = gate(norm(x) @ weights + bias) + residual, for the listed rows of x. Null means "leave out".
struct Linear {
  const float* x;  // [.., inputs]
  Matrix weights;
  const float* norm;      // [inputs], the scale of an RMS norm
  const float* bias;      // [panels * kPanel], in the weights' column order
  const float* residual;  // like out
  float* out;             // [.., outputs]
  const int32_t* rows;
  int64_t row_count, inputs, outputs;
  float epsilon;
  bool gated;  // a panel is 16 gates, then their 16 values; the result is silu(gate) * value
  bool gelu;   // in its tanh form, in place of silu
};

struct WeightFormat {
  const char* name;  // `Linear.format` in Python
  // Whether the buffer's type and shape are those of a matrix with so many inputs. The other two
  // functions rely on it.
  bool (*matches)(const Matrix&, int64_t inputs);
  void (*linear)(const Workers&, const Linear&);
  // One column as floats, for an embedding lookup. Null if XLA's gather does that.
  void (*read_column)(const Matrix&, int64_t column, float* out);
};

}  // namespace specjax
