// Shifting one request's tokens.
#pragma once

#include <algorithm>
#include <cstdint>

namespace specjax {

// Each of `count` tokens but the last takes its right-hand neighbour's value. Then `token` is
// stored at `index`, if that is one of them.
inline void shift_left(const int32_t* tokens, int64_t count, int32_t token, int64_t index,
                       int32_t* shifted) {
  if (count <= 0) return;
  std::copy_n(tokens + 1, count - 1, shifted);
  shifted[count - 1] = tokens[count - 1];
  if (0 <= index && index < count) shifted[index] = token;
}

}  // namespace specjax
