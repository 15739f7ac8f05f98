// A matrix in any weight format, found by the format's name.
#pragma once

#include <optional>
#include <string_view>

#include "algorithms/kernels.h"

namespace specjax {

// Check `matches` before any other use.
class Weights {
 public:
  Weights(std::string_view name, const Matrix& matrix) : matrix(matrix), format_(find_format(name)) {
    if (QuantizedMatrix::is_named_by(name)) quantized_.emplace(quantized_kernels(), name, matrix);
  }

  bool matches(int64_t inputs, bool gated) const {
    return quantized_ ? quantized_->matches(inputs, gated) : format_ && format_->matches(matrix, inputs);
  }
  // Quantized matrices have no padding columns, in the bias or in the result.
  bool gives(int64_t outputs, bool gated) const {
    return quantized_ ? outputs * (1 + gated) == columns() : outputs * (1 + gated) <= columns();
  }
  bool reads_columns() const { return quantized_ || format_->read_column; }
  int64_t columns() const { return quantized_ ? quantized_->columns() : matrix.shape[0] * kPanel; }

  void linear(const Workers& workers, const Linear& a) const {
    quantized_ ? quantized_->linear(workers, a) : format_->linear(workers, a);
  }
  void read_column(int64_t column, float* out) const {
    quantized_ ? quantized_->read_column(column, out) : format_->read_column(matrix, column, out);
  }

  const Matrix matrix;

 private:
  static const WeightFormat* find_format(std::string_view name) {
    for (const WeightFormat* format = kernels().formats; format->name; ++format) {
      if (name == format->name) return format;
    }
    return nullptr;
  }

  const WeightFormat* format_;
  std::optional<QuantizedMatrix> quantized_;
};

}  // namespace specjax
