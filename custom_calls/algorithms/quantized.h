// Matmuls with matrices of ggml's blocks. specjax/_nn/formats/quantized.py lays out their buffers.
#pragma once

#include <cstdint>
#include <string_view>

#include "algorithms/weight_format.h"

namespace specjax {

constexpr int kStrip = 32;  // the columns that are stored together
constexpr int kLead = 8192;  // how many bytes ahead the weights are fetched

// The address is an integer because it runs past the end of its buffer, which only a prefetch may.
__attribute__((always_inline)) static inline void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// One instruction set's kernels for one type of block.
struct BlockKernels {
  const char* name;
  int weights, bytes;  // of one column's block
  // The bytes that a row of x takes once it is rounded, and what rounds the listed row `row` into a
  // buffer for all of them. Null for floats.
  int64_t (*rounded_bytes)(int64_t inputs);
  void (*quantize_row)(const Linear&, int64_t row, void* rounded);
  // Adds a strip times the listed rows to `sums` [row][kStrip].
  void (*multiply)(const Linear&, const char* strip, const void* rounded, float* sums);
  void (*read_column)(const char* strip, int64_t inputs, int column, float* out);
};

struct QuantizedKernels {
  const BlockKernels* types;  // ends with one whose name is null
  // Applies the bias, gate and residual to the `sums` of `count` columns from `column` on, and
  // stores them. `values` are the sums that a gate multiplies.
  void (*finish)(const Linear&, int64_t column, int64_t count, const float* sums, const float* values);
};

extern const QuantizedKernels kAmxQuantized, kVnniQuantized, kAvx2Quantized, kNeonQuantized,
    kPortableQuantized;

// The tensors that a matrix fuses, each with its own type.
class QuantizedMatrix {
 public:
  static bool is_named_by(std::string_view format) { return format.substr(0, 7) == "strips "; }

  QuantizedMatrix(const QuantizedKernels&, std::string_view format, const Matrix& buffer);

  // Whether the format is well formed, and the buffer has its size. The rest relies on it.
  bool matches(int64_t inputs, bool gated) const;
  int64_t columns() const { return columns_; }
  void linear(const Workers&, const Linear&) const;
  void read_column(int64_t column, float* out) const;

 private:
  struct Part {
    const BlockKernels* type;
    const char* strips;
    int64_t first_column, columns, strip_bytes;
  };
  struct Band;
  static constexpr int kMostParts = 8;

  const QuantizedKernels& kernels_;
  Part parts_[kMostParts];
  int count_ = 0;
  int64_t inputs_ = 0, columns_ = 0;
  bool valid_ = false;
};

}  // namespace specjax
