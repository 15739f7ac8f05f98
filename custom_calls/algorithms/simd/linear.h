// The parts of a matmul that the weight formats share. Up to a dozen rows of x cost about what one
// does: the weights cross the memory bus once, and are fetched while earlier ones are multiplied.
//
// A step is one 32-bit word of a row of x: one float, or two neighbouring bfloat16 inputs.
#pragma once

#include "algorithms/kernels.h"
#include "algorithms/simd/tile.h"

namespace specjax {
namespace {

// Rows are taken this many at a time, so that they stay in the L2 cache while the panels pass.
constexpr int64_t kBandRows = 168;
constexpr int kTileRows = kLanes == 16 ? 14 : kLanes == 8 ? 6 : 4;
constexpr int kStepBytes = kPanel * sizeof(Word);  // of an uncompressed panel

template <typename Element>
SPECJAX_INLINE int64_t steps_of(const Linear& a) {
  return ceil_div(a.inputs, kPerWord<Element>);
}

// What one row takes in a block of the packed rows.
template <typename Element>
constexpr int64_t kRowWords = kBlockSteps * (kWidened<Element> ? 2 : 1);

// Normalises and rounds the rows into [block][row][kRowWords] words.
template <typename Element>
void pack_rows(const Linear& a, Word* packed) {
  constexpr int64_t kBlockInputs = kBlockSteps * kPerWord<Element>;
  for (int64_t row = 0; row < a.row_count; ++row) {
    const float* x = a.x + a.rows[row] * a.inputs;
    const float scale = a.norm ? inverse_rms(x, a.inputs, a.epsilon) : 1;
    for (int64_t i = 0; i < a.inputs; i += kLanes) {
      Vec v = load(x + i, a.inputs - i);
      if (a.norm) v = v * scale * load(a.norm + i, a.inputs - i);
      Word* block = packed + (i / kBlockInputs * a.row_count + row) * kRowWords<Element>;
      if constexpr (kWidened<Element>) {
        store(reinterpret_cast<float*>(block) + i % kBlockInputs, Vec(rounded(v) & 0xffff0000));
      } else {
        store(reinterpret_cast<Element*>(block) + i % kBlockInputs, v);
      }
    }
  }
}

// `multiply_tile` for widened rows, with the same sums in the same order.
template <int Rows, int Vectors>
SPECJAX_INLINE void multiply_widened(const float* x, const Word* columns, int64_t steps, float* sums,
                                     bool resume, Prefetch ahead) {
  Vec held[Rows * Vectors];
  const auto sum = [&](int i) { return sums + i / Vectors * kPanel + i % Vectors * kLanes; };
  SPECJAX_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) held[i] = resume ? load(sum(i)) : Vec{};
  for (const float* end = x + 2 * steps; x != end; x += 2, columns += kPanel) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address));
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + ahead.stride));
    ahead.address += 2 * ahead.stride;
    SPECJAX_UNROLL
    for (int half = 0; half < 2; ++half) {
      asm volatile("" ::: "memory");  // Keeping the words for the second half would spill a sum.
      Vec weights[Vectors];
      SPECJAX_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Bits words = read<Bits>(columns + v * kLanes, kLanes);
        weights[v] = Vec(half ? words & 0xffff0000 : words << 16);
      }
      SPECJAX_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const Vec input = splat(x[i / Vectors * kRowWords<Bf16> + half]);
        held[i] = multiply_add(weights[i % Vectors], input, held[i]);
      }
    }
  }
  SPECJAX_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) store(sum(i), held[i]);
}

template <typename Element, int Rows>
__attribute__((noinline)) void multiply_block(const Word* x, const Word* weights, int64_t steps,
                                              float* sums, bool resume, Prefetch ahead) {
  // With few rows, more columns at once keep the multipliers busy.
  constexpr int kVectors = least(kPanel / kLanes, Rows == 1 ? 4 : 2);
  constexpr int kColumns = kVectors * kLanes;
  ahead.stride = ceil_div(ahead.stride * kColumns, kPanel);
  for (int column = 0; column < kPanel; column += kColumns) {
    if constexpr (kWidened<Element>) {
      multiply_widened<Rows, kVectors>(reinterpret_cast<const float*>(x), weights + column, steps,
                                       sums + column, resume, ahead);
    } else {
      multiply_tile<Element, Rows, kVectors, kPanel>(x, kBlockSteps, weights + column, steps,
                                                     sums + column, resume, ahead);
    }
    ahead.address += 2 * ahead.stride * steps;
  }
}

// The outputs' cache lines were last on another core. Fetching them takes as long as multiplying a
// short panel, so it starts early.
inline void prefetch_outputs(const Linear& a, int64_t panel) {
  const int width = a.gated ? kPanel / 2 : kPanel;
  for (int64_t column = panel * width; column < least(a.outputs, (panel + 1) * width); column += 16) {
    for (int64_t row = 0; row < a.row_count; ++row) {
      const int64_t at = a.rows[row] * a.outputs + column;
      __builtin_prefetch(a.out + at, 1);
      if (a.residual) __builtin_prefetch(a.residual + at);
    }
  }
}

// Applies the bias, gate and residual to a panel's sums [row][kPanel], and stores them.
inline void finish_panel(const Linear& a, int64_t panel, const float* sums) {
  const int width = a.gated ? kPanel / 2 : kPanel;
  for (int64_t row = 0; row < a.row_count; ++row, sums += kPanel) {
    const auto biased = [&](int i) {
      return a.bias ? load(sums + i) + load(a.bias + panel * kPanel + i) : load(sums + i);
    };
    for (int i = 0; i < width && panel * width + i < a.outputs; i += kLanes) {
      const int64_t column = panel * width + i, at = a.rows[row] * a.outputs + column;
      Vec v = biased(i);
      if (a.gated) v = activate(v, a.gelu) * biased(width + i);
      if (a.residual) v += load(a.residual + at, a.outputs - column);
      store(a.out + at, v, a.outputs - column);
    }
  }
}

// Calls multiply(Constant<rows>, x, block, steps, sums, resume, ahead) for each block of a panel and
// each tile of at most Most rows. The tiles share the fetching of what comes next, so that the bus
// is never idle; `lone_stride` is the prefetch stride of the only tile, if there is just one.
template <typename Element, int Most, typename Multiply>
SPECJAX_INLINE void sweep(const Linear& a, const Word* packed, const char* stored, int step_bytes,
                          int lone_stride, float* sums, const Multiply& multiply) {
  const int tiles = ceil_div(a.row_count, Most);
  const int short_tile = a.row_count / tiles, long_tiles = a.row_count % tiles;
  const int64_t lead = kLanes == 16 && tiles == 1 ? 8192 : kBlockSteps * step_bytes;
  const int stride = ceil_div(lone_stride, tiles);
  const int64_t all_steps = steps_of<Element>(a);
  for (int64_t step = 0; step < all_steps; step += kBlockSteps) {
    const int64_t steps = least(kBlockSteps, all_steps - step);
    const char* block = stored + step * step_bytes;
    const int64_t share = ceil_div(steps * step_bytes, tiles);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = short_tile + (tile < long_tiles);
      const Prefetch ahead{reinterpret_cast<uintptr_t>(block) + lead + tile * share, stride};
      with_constant<Most>(rows, [&](auto constant) {
        multiply(constant, packed + (step / kBlockSteps * a.row_count + row) * kRowWords<Element>,
                 block, steps, sums + row * kPanel, step > 0, ahead);
      });
      row += rows;
    }
  }
}

// Scratch for the packed rows of x.
template <typename Element>
SPECJAX_INLINE Word* rows_scratch(const Linear& a) {
  const int64_t words = ceil_div(steps_of<Element>(a), kBlockSteps) * a.row_count * kRowWords<Element>;
  return static_cast<Word*>(thread_scratch(words * sizeof(Word)));
}

// Returns the panel's weights. A thread's first panel also fills `packed`.
template <typename Element>
SPECJAX_INLINE const char* begin_panel(const Linear& a, int64_t panel, int step_bytes, bool first,
                                       Word* packed) {
  const int64_t steps = steps_of<Element>(a);
  const char* stored = static_cast<const char*>(a.weights.data) + panel * steps * step_bytes;
  if (first) {
    for (int64_t byte = 0; byte < least(kBlockSteps, steps) * step_bytes; byte += 64) {
      __builtin_prefetch(stored + byte);
    }
    // Each thread packs its own copy, which costs less than a barrier and shared cache lines.
    pack_rows<Element>(a, packed);
  }
  prefetch_outputs(a, panel);
  return stored;
}

// Runs `multiply` for every panel, in parallel. Its context is a `Linear` of at most kBandRows rows.
inline void for_each_panel(const Workers& workers, const Linear& a, int64_t steps, LoopBody multiply) {
  const int64_t panels = a.weights.shape[0], bands = ceil_div(a.row_count, kBandRows);
  for (int64_t i = 0; i < bands; ++i) {
    Linear band = a;
    band.rows += a.row_count * i / bands;
    band.row_count = a.row_count * (i + 1) / bands - a.row_count * i / bands;
    parallel_for(workers, panels, panels * steps * (8 + band.row_count), multiply, &band);
  }
}

inline void add_normed(const float* residual, const float* x, const float* norm, float epsilon,
                       int64_t size, float* out) {
  const float scale = inverse_rms(x, size, epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    store(out + i, load(residual + i, left) + load(x + i, left) * scale * load(norm + i, left), left);
  }
}

}  // namespace
}  // namespace specjax
