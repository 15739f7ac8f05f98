// A mixture of experts: each token goes through the few gated MLPs that its router ranks highest.
#pragma once

#include <cstdint>
#include <string_view>

#include "algorithms/weights.h"

namespace specjax {

// One matrix for each expert, all of one format and shape.
struct ExpertMatrices {
  std::string_view format;
  Matrix first;
  int64_t stride;  // in bytes

  Weights operator[](int64_t expert) const {
    Matrix matrix = first;
    matrix.data = static_cast<const char*>(first.data) + expert * stride;
    return {format, matrix};
  }
};

// out = residual + scale * the sum of probability * expert(norm(x)) over a token's `top_k` experts,
// for the listed rows. Only the experts from `first_held` on are here, and the others add nothing.
struct Experts {
  const float* x;         // [.., hidden]
  const float* norm;      // [hidden], the scale of an RMS norm
  const float* logits;    // [.., experts], the router's
  const float* residual;  // like x
  float* out;
  ExpertMatrices gate_up, down;
  const int32_t* rows;
  int64_t row_count, hidden, width, experts, top_k, first_held, held;
  float epsilon, scale;
  bool normalize;  // whether the chosen experts' probabilities are scaled to a sum of 1
  bool gelu;
};

// Multiplies each chosen expert once, by all the tokens that chose it.
void run_experts(const Workers&, const Experts&);

}  // namespace specjax
