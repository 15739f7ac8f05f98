// A strip times the rounded rows. For each block, a row's integer dot product is exact, and is then
// scaled and added in float32 in the order of the blocks. So no tiling changes a bit of the result.
#pragma once

#include "algorithms/simd/quantized/activations.h"

namespace specjax {
namespace {

// A tile is this many rows by this many vectors of columns: as many sums as registers allow.
#if defined(SPECJAX_AVX512) || defined(SPECJAX_AVX2)
constexpr int kTileRows = 6, kTileVectors = 2;
#elif defined(SPECJAX_NEON)
constexpr int kTileRows = 4, kTileVectors = 4;
#else
constexpr int kTileRows = 2, kTileVectors = 4;
#endif
constexpr int kTileColumns = kTileVectors * kLanes, kStripVectors = kStrip / kLanes;

// Up to this many rows unpack the weights in registers. Five or six bits need more registers.
template <typename Type>
constexpr int kPackedRows = kLanes == 16 ? 8 : kLanes == 4 ? 2 : Type::kBits == 5 || Type::kBits == 6 ? 4 : 6;

// What `add_products` takes at one of a block's `kSteps`.
template <typename Type>
SPECJAX_INLINE Bits operand(const Type& weights, int j, int step, int column) {
  if (kPairs<Type::kBits>) return byte_pairs(weights.codes(j, step / 2, column), step % 2);
  return weights.codes(j, step, column);
}

// A tile's columns of a block, whose bits have been unpacked once for many tiles.
template <typename Type>
struct alignas(64) Unpacked {
  uint32_t operands[kSteps<Type>][kTileColumns];
  float factors[Type::kScales + Type::kMinimum][kTileColumns];

  SPECJAX_INLINE Vec scale(int, int part, int column) const { return load(factors[part] + column); }
  SPECJAX_INLINE Vec minimum(int, int column) const { return load(factors[Type::kMinimum] + column); }
};

template <typename Type>
SPECJAX_INLINE Bits operand(const Unpacked<Type>& weights, int, int step, int column) {
  return read<Bits>(weights.operands[step] + column, kLanes);
}

struct TileScales {
  Vec scales[kTileVectors], minimums[kTileVectors];
};

template <typename Type, typename Weights>
SPECJAX_INLINE TileScales scales_of(const Weights& weights, int j, int part, int column) {
  TileScales found;
  SPECJAX_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    found.scales[v] = weights.scale(j, part, column + v * kLanes);
    found.minimums[v] = Type::kMinimum ? weights.minimum(j, column + v * kLanes) : Vec{};
  }
  return found;
}

// Adds a row's integer `products`, for one of a block's scales, to its float `sums`.
template <typename Type>
SPECJAX_INLINE void add_scaled(const Ints (&products)[kTileVectors], const Activations<Type>& x, int part,
                               const TileScales& tile, Vec* sums) {
  Vec added[kTileVectors];  // After each store the compiler would load the row's scale again.
  SPECJAX_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    Vec dot = to_floats(kShortSums<Type::kBits> ? widen(products[v]) : products[v]);
    dot = kCentre<Type> == Type::kZero ? dot * x.scale : multiply_add(dot, splat(x.scale), splat(x.offset[part]));
    added[v] = multiply_add(dot, tile.scales[v], sums[v]);
    if (Type::kMinimum) added[v] = multiply_add(tile.minimums[v], splat(x.sum), added[v]);
  }
  SPECJAX_UNROLL
  for (int v = 0; v < kTileVectors; ++v) sums[v] = added[v];
}

// Adds block j of `weights`, from `column` on, times Rows rows to `sums` [Rows][kStripVectors].
template <typename Type, int Rows, typename Weights>
SPECJAX_INLINE void multiply_block(const Weights& weights, int j, int column, const Activations<Type>* x,
                                   Vec* sums) {
  constexpr int kEach = kSteps<Type> / Type::kScales;
  SPECJAX_UNROLL
  for (int part = 0; part < Type::kScales; ++part) {
    Ints held[Rows][kTileVectors];
    SPECJAX_UNROLL
    for (int step = part * kEach; step < (part + 1) * kEach; ++step) {
      asm volatile("" ::: "memory");  // Keeping words for a later step would spill a sum.
      Bits codes[kTileVectors];
      SPECJAX_UNROLL
      for (int v = 0; v < kTileVectors; ++v) codes[v] = operand(weights, j, step, column + v * kLanes);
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
    const TileScales scales = scales_of<Type>(weights, j, part, column);
    SPECJAX_UNROLL
    for (int r = 0; r < Rows; ++r) add_scaled(held[r], x[r * kChunk], part, scales, sums + r * kStripVectors);
  }
}

// All rows are one tile, which unpacks the weights in registers as it goes.
template <typename Type, int Rows>
__attribute__((noinline)) void multiply_packed(const char* strip, int64_t blocks,
                                               const Activations<typename Type::Kind>* x, Vec* sums) {
  constexpr int kShare = kStrip * Type::kBytes / Type::kBlocks;
  // So many blocks of 32 are compiled in a row, which makes the shifts of their low bits constants.
  constexpr int kUnrolled = Type::kBlocks == 1 ? 1 : Type::kBits == 6 ? 4 : 2;
  for (int64_t block = 0; block < blocks; strip += kStrip * Type::kBytes) {
    const Type weights(strip);
    SPECJAX_ROLLED
    for (unsigned first = 0; first < Type::kBlocks; first += kUnrolled) {
      SPECJAX_UNROLL
      for (unsigned i = 0; i < kUnrolled; ++i, ++x) {
        const unsigned j = first / kUnrolled * kUnrolled + i;
        SPECJAX_ROLLED
        for (int column = 0; column < kStrip; column += kTileColumns) {
          const uintptr_t ahead = uintptr_t(strip) + kLead + j * kShare + column * kShare / kStrip;
          SPECJAX_UNROLL
          for (int byte = 0; byte < kShare * kTileColumns / kStrip; byte += 64) fetch(ahead + byte);
          multiply_block<typename Type::Kind, Rows>(weights, j, column, x, sums + column / kLanes);
        }
      }
    }
    block += Type::kBlocks;
    if (block % kChunk == 0) x += (Rows - 1) * kChunk;
  }
}

template <typename Type>
__attribute__((noinline)) void unpack(const char* stored, int64_t blocks, int first_column,
                                      Unpacked<typename Type::Kind>* out) {
  for (const auto* end = out + blocks; out != end; stored += kStrip * Type::kBytes) {
    const Type weights(stored);
    SPECJAX_UNROLL
    for (int j = 0; j < Type::kBlocks; ++j, ++out) {
      SPECJAX_ROLLED
      for (int at = 0; at < kTileColumns; at += kLanes) {
        const int column = first_column + at;
        Bits operands[kSteps<Type>];
        SPECJAX_UNROLL
        for (int step = 0; step < kSteps<Type>; ++step) operands[step] = operand(weights, j, step, column);
        SPECJAX_UNROLL
        for (int step = 0; step < kSteps<Type>; ++step) write(out->operands[step] + at, operands[step], kLanes);
        SPECJAX_UNROLL
        for (int part = 0; part < Type::kScales; ++part) store(out->factors[part] + at, weights.scale(j, part, column));
        if constexpr (Type::kMinimum) store(out->factors[1] + at, weights.minimum(j, column));
      }
    }
  }
}

// The weights that come next. All tiles share the fetching, so that the memory bus is never idle.
struct Ahead {
  uintptr_t address;
  int bytes;  // for each block of each tile

  SPECJAX_INLINE void fetch_share() {
    SPECJAX_ROLLED
    for (int byte = 0; byte < bytes; byte += 64) fetch(address + byte);
    address += bytes;
  }
};

// One tile of several.
template <typename Type, int Rows>
__attribute__((noinline)) void multiply_unpacked(const Unpacked<Type>* weights, int64_t blocks,
                                                 const Activations<Type>* x, Vec* sums, Ahead ahead) {
  constexpr int kHeld = kLanes == 16 ? Rows * kStripVectors : 0;  // float sums that registers hold
  Vec held[Rows * kStripVectors];
  SPECJAX_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = sums[i];
  for (int64_t block = 0; block < blocks; ++block) {
    ahead.fetch_share();
    multiply_block<Type, Rows>(weights[block], 0, 0, x + block, kHeld ? held : sums);
  }
  SPECJAX_UNROLL
  for (int i = 0; i < kHeld; ++i) sums[i] = held[i];
}

// Unpacks a strip a chunk at a time, and calls multiply(weights, blocks, x, sums, tile, ahead) for
// each of its `tiles`. `x` and `sums` are those of the first row.
template <typename Type, typename Multiply>
SPECJAX_INLINE void sweep(const Linear& a, const char* strip, const void* rounded, Vec* sums, int tiles,
                          const Multiply& multiply) {
  using Kind = typename Type::Kind;
  constexpr int kChunkBytes = kChunk / Type::kBlocks * kStrip * Type::kBytes;
  const int share = ceil_div(kChunkBytes / kChunk * kTileColumns / kStrip, tiles);
  Unpacked<Kind> weights[kChunk];
  for (int64_t block = 0, blocks = a.inputs / kBlock; block < blocks; block += kChunk, strip += kChunkBytes) {
    const auto* x = static_cast<const Activations<Kind>*>(rounded) + block * a.row_count;
    const int64_t size = least(kChunk, blocks - block);
    // The next chunk is read all at once, so even its end must have been asked for well before.
    Ahead ahead{uintptr_t(strip) + kChunkBytes + kLead / 2, share};
    for (int column = 0; column < kStrip; column += kTileColumns) {
      unpack<Type>(strip, size, column, weights);
      for (int tile = 0; tile < tiles; ++tile, ahead.address += share * size) {
        multiply(weights, size, x, sums + column / kLanes, tile, ahead);
      }
    }
  }
}

// Adds a strip times the listed rows, which `quantize_row` has rounded, to `sums` [row][kStrip].
template <typename Type>
void multiply_strip(const Linear& a, const char* strip, const void* rounded, float* floats) {
  using Kind = typename Type::Kind;
  Vec* all_sums = reinterpret_cast<Vec*>(floats);
  const int count = a.row_count;
  if (count <= kPackedRows<Type>) {
    return with_constant<kPackedRows<Type>>(count, [&](auto rows) {
      const auto* x = static_cast<const Activations<Kind>*>(rounded);
      multiply_packed<Type, rows.value>(strip, a.inputs / kBlock, x, all_sums);
    });
  }
  const int tiles = ceil_div(count, kTileRows), short_tile = count / tiles, long_tiles = count % tiles;
  const auto multiply = [&](auto* weights, int64_t blocks, auto* x, Vec* sums, int tile, Ahead ahead) {
    const int row = tile * short_tile + least(tile, long_tiles);
    with_constant<kTileRows>(short_tile + (tile < long_tiles), [&](auto rows) {
      // Smaller tiles never occur, and would take time to compile.
      if constexpr (rows.value >= least(kPackedRows<Type> + 1, (kTileRows + 1) / 2)) {
        multiply_unpacked<Kind, rows.value>(weights, blocks, x + row * kChunk, sums + row * kStripVectors, ahead);
      }
    });
  };
  sweep<Type>(a, strip, rounded, all_sums, tiles, multiply);
}

}  // namespace
}  // namespace specjax
