// A strip times the rounded rows. For each block, a row's integer dot product is exact, and is then
// scaled and added in float32 in the order of the blocks. So no tiling changes a bit of the result.
#pragma once

#include "algorithms/simd/quantized/activations.h"

namespace specjax {
namespace {

// A tile is this many rows by this many vectors of columns: as many sums as registers allow.
#if defined(SPECJAX_AVX512)
constexpr int kTileRows = 8, kTileVectors = 1;
#elif defined(SPECJAX_AVX2)
constexpr int kTileRows = 6, kTileVectors = 2;
#elif defined(SPECJAX_NEON)
constexpr int kTileRows = 4, kTileVectors = 4;
#else
constexpr int kTileRows = 2, kTileVectors = 4;
#endif
static_assert(kTileVectors * kLanes == kStrip);

// Up to this many rows unpack the weights in registers. Five or six bits need more registers.
template <typename Type>
constexpr int kPackedRows = kLanes == 4 ? 2 : Type::kBits == 5 || Type::kBits == 6 ? 4 : kTileRows;

constexpr int kLead = 4096;  // how many bytes ahead the weights are fetched

// The address is an integer because it runs past the end of its buffer, which only a prefetch may.
SPECJAX_INLINE void fetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

// What `add_products` takes at one of a block's `kSteps`.
template <typename Type>
SPECJAX_INLINE Bits operand(const Type& weights, int j, int step, int column) {
  if (kPairs<Type::kBits>) return byte_pairs(weights.codes(j, step / 2, column), step % 2);
  return weights.codes(j, step, column);
}

// A block whose bits have been unpacked once, for many tiles.
template <typename Type>
struct alignas(64) Unpacked {
  uint32_t operands[kSteps<Type>][kStrip];
  float factors[Type::kScales + Type::kMinimum][kStrip];

  SPECJAX_INLINE Vec scale(int, int part, int column) const { return load(factors[part] + column); }
  SPECJAX_INLINE Vec minimum(int, int column) const { return load(factors[Type::kMinimum] + column); }
};

template <typename Type>
SPECJAX_INLINE Bits operand(const Unpacked<Type>& weights, int, int step, int column) {
  return read<Bits>(weights.operands[step] + column, kLanes);
}

// Adds a row's integer sums, for one of block j's scales, to its float `sums` from `column` on.
template <typename Type>
SPECJAX_INLINE void add_scaled(Ints products, const Activations<Type>& x, int part, Vec scale,
                               Vec minimum, float* sums) {
  Vec dot = to_floats(kShortSums<Type::kBits> ? widen(products) : products);
  dot = kCentre<Type> == Type::kZero ? dot * x.scale : multiply_add(dot, splat(x.scale), splat(x.offset[part]));
  Vec sum = multiply_add(dot, scale, load(sums));
  if (Type::kMinimum) sum = multiply_add(minimum, splat(x.sum), sum);
  store(sums, sum);
}

// Adds block j of `weights` times Rows rows to `sums` [Rows][kStrip].
template <typename Type, int Rows, typename Weights>
SPECJAX_INLINE void multiply_block(const Weights& weights, int j, const Activations<Type>* x, float* sums) {
  constexpr int kEach = kSteps<Type> / Type::kScales;
  SPECJAX_UNROLL
  for (int part = 0; part < Type::kScales; ++part) {
    Ints held[Rows][kTileVectors];
    SPECJAX_UNROLL
    for (int step = part * kEach; step < (part + 1) * kEach; ++step) {
      asm volatile("" ::: "memory");  // Keeping words for a later step would spill a sum.
      Bits codes[kTileVectors];
      SPECJAX_UNROLL
      for (int v = 0; v < kTileVectors; ++v) codes[v] = operand(weights, j, step, v * kLanes);
      SPECJAX_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Activations<Type>& row = x[r * kChunk];
        SPECJAX_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (step == part * kEach) held[r][v] = kCentre<Type> ? Ints(row.start[part] + Bits{}) : Ints{};
          held[r][v] = add_products<Type::kBits>(held[r][v], codes[v], row.words[step] + Bits{});
          pin(held[r][v]);
        }
      }
    }
    SPECJAX_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const int column = v * kLanes;
      const Vec scale = weights.scale(j, part, column);
      const Vec minimum = Type::kMinimum ? weights.minimum(j, column) : Vec{};
      SPECJAX_UNROLL
      for (int r = 0; r < Rows; ++r) {
        add_scaled(held[r][v], x[r * kChunk], part, scale, minimum, sums + r * kStrip + column);
      }
    }
  }
}

// All rows are one tile, which unpacks the weights in registers as it goes.
template <typename Type, int Rows>
__attribute__((noinline)) void multiply_packed(const char* strip, int64_t blocks,
                                               const Activations<typename Type::Kind>* x, float* sums) {
  constexpr int kShare = kStrip * Type::kBytes / Type::kBlocks, kUnrolled = Type::kBlocks == 1 ? 1 : Type::kBits == 6 ? 4 : 2;
  for (int64_t block = 0; block < blocks; strip += kStrip * Type::kBytes) {
    const Type weights(strip);
    _Pragma("GCC unroll 1")
    for (unsigned first = 0; first < Type::kBlocks; first += kUnrolled) {
      SPECJAX_UNROLL
      for (unsigned i = 0; i < kUnrolled; ++i) {
        const unsigned j = first / kUnrolled * kUnrolled + i;
        SPECJAX_UNROLL
        for (int byte = 0; byte < kShare; byte += 64) fetch(uintptr_t(strip) + kLead + j * kShare + byte);
        multiply_block<typename Type::Kind, Rows>(weights, j, x++, sums);
      }
    }
    block += Type::kBlocks;
    if (block % kChunk == 0) x += (Rows - 1) * kChunk;
  }
}

template <typename Type>
__attribute__((noinline)) void unpack(const char* stored, int64_t blocks, Unpacked<typename Type::Kind>* out) {
  for (const auto* end = out + blocks; out != end; stored += kStrip * Type::kBytes) {
    const Type weights(stored);
    SPECJAX_UNROLL
    for (int j = 0; j < Type::kBlocks; ++j, ++out) {
      for (int column = 0; column < kStrip; column += kLanes) {
        SPECJAX_UNROLL
        for (int step = 0; step < kSteps<Type>; ++step) {
          write(out->operands[step] + column, operand(weights, j, step, column), kLanes);
        }
        for (int part = 0; part < Type::kScales; ++part) {
          store(out->factors[part] + column, weights.scale(j, part, column));
        }
        if constexpr (Type::kMinimum) store(out->factors[1] + column, weights.minimum(j, column));
      }
    }
  }
}

// One tile of several. For each block it fetches `lines` cache lines, from `ahead` on.
template <typename Type, int Rows>
__attribute__((noinline)) void multiply_unpacked(const Unpacked<Type>* weights, int64_t blocks,
                                                 const Activations<Type>* x, float* sums,
                                                 uintptr_t ahead, int lines) {
  for (int64_t block = 0; block < blocks; ++block) {
    _Pragma("GCC unroll 1")
    for (int line = 0; line < lines; ++line, ahead += 64) fetch(ahead);
    multiply_block<Type, Rows>(weights[block], 0, x + block, sums);
  }
}

// Adds a strip times the listed rows, which `quantize_row` has rounded, to `sums` [row][kStrip].
template <typename Type>
void multiply_strip(const Linear& a, const char* strip, const void* rounded, float* sums) {
  using Kind = typename Type::Kind;
  const auto* x = static_cast<const Activations<Kind>*>(rounded);
  const int64_t blocks = a.inputs / kBlock;
  const int count = a.row_count;
  if (count <= kPackedRows<Type>) {
    return with_constant<kPackedRows<Type>>(count, [&](auto rows) {
      multiply_packed<Type, rows.value>(strip, blocks, x, sums);
    });
  }
  constexpr int kChunkBytes = kChunk / Type::kBlocks * kStrip * Type::kBytes;
  const int tiles = ceil_div(count, kTileRows), short_tile = count / tiles, long_tiles = count % tiles;
  // The tiles share the fetching of what comes next, so that the memory bus is never idle.
  const int lines = ceil_div(kChunkBytes, 64 * kChunk * tiles);
  Unpacked<Kind> weights[kChunk];
  for (int64_t block = 0; block < blocks; block += kChunk, strip += kChunkBytes) {
    const int64_t size = least(kChunk, blocks - block);
    unpack<Type>(strip, size, weights);
    uintptr_t ahead = uintptr_t(strip) + kChunkBytes;
    for (int tile = 0, row = 0; tile < tiles; ++tile, ahead += 64 * lines * size) {
      const int rows = short_tile + (tile < long_tiles);
      with_constant<kTileRows>(rows, [&](auto constant) {
        // Smaller tiles never occur, and would take time to compile.
        if constexpr (constant.value >= least(kPackedRows<Type> + 1, (kTileRows + 1) / 2)) {
          multiply_unpacked<Kind, constant.value>(weights, size, x + block * count + row * kChunk,
                                                  sums + row * kStrip, ahead, lines);
        }
      });
      row += rows;
    }
  }
}

}  // namespace
}  // namespace specjax
