// SGLang's tree for one request with a lane for each node, so that a search is one comparison.
#pragma once

#include "algorithms/kernels.h"
#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

constexpr int kMostLanes = 64;

constexpr uint64_t lanes_below(int count) { return ~uint64_t{0} >> (kMostLanes - count); }

SPECJAX_INLINE __m512i node_numbers() {
  return _mm512_set_epi64(0x3f3e3d3c3b3a3938, 0x3736353433323130, 0x2f2e2d2c2b2a2928,
                          0x2726252423222120, 0x1f1e1d1c1b1a1918, 0x1716151413121110,
                          0x0f0e0d0c0b0a0908, 0x0706050403020100);
}

// The `lanes` of 32 integers, in 16 bits each. The others, and any that do not fit, are all ones.
SPECJAX_INLINE __m512i read_narrowed(const int32_t* from, uint32_t lanes) {
  const __m512i none = _mm512_set1_epi32(-1);
  const auto half = [&](int at) {
    return _mm512_maskz_cvtusepi32_epi16(-1, _mm512_mask_loadu_epi32(none, lanes >> at, from + at));
  };
  return _mm512_inserti32x8(_mm512_castsi256_si512(half(0)), half(16), 1);
}

SPECJAX_INLINE void write_widened(__m512i bytes, int count, int32_t* to) {
  alignas(64) __m128i quarters[4];
  _mm512_store_si512(quarters, bytes);
  for (int at = 0; at < count; at += 16) {
    const __m512i wide = _mm512_maskz_cvtepi8_epi32(-1, quarters[at / 16]);
    _mm512_mask_storeu_epi32(to + at, lanes_below(count) >> at, wide);
  }
}

// Each node's parent as a byte, or -1, for a tree that fits `kHalves` times 32 lanes. An id's group
// is its place in `parent_list`. Lane 0 is the root, which has no id.
template <int kHalves>
SPECJAX_INLINE __m512i find_parents(const sglang::Selection& selection, int groups) {
  const auto [nodes, topk, depth, parent_list, selected] = selection;
  const uint64_t drafts = lanes_below(nodes) - 1, listed = lanes_below(groups) - 1;
  const __m512i low_list = read_narrowed(parent_list, listed);
  const __m512i high_list = read_narrowed(parent_list + 32, listed >> 32);
  // Rounded up, which divides exactly while an id times topk is below 2^15.
  const __m512i reciprocal = _mm512_set1_epi16((1 << 15) / topk + 1);
  const __m512i none = _mm512_set1_epi16(-1), candidates = _mm512_set1_epi16(groups * topk);
  __m512i wanted[kHalves], parents[kHalves];
  for (int half = 0; half < kHalves; ++half) {
    const __m512i ids = read_narrowed(selected - 1 + 32 * half, drafts >> 32 * half);
    const __m512i group = _mm512_mulhi_epu16(_mm512_add_epi16(ids, ids), reciprocal);
    if (_mm512_cmplt_epu16_mask(ids, candidates) != uint32_t(drafts >> 32 * half)) return none;
    wanted[half] = _mm512_permutex2var_epi16(low_list, group, high_list);
    parents[half] = _mm512_maskz_mov_epi16(_mm512_test_epi16_mask(group, group), none);
  }
  SPECJAX_UNROLL
  for (int node = 32 * kHalves - 1; node > 0; --node) {
    if (node >= nodes) continue;
    const __m512i id = _mm512_set1_epi16(selected[node - 1]);
    for (int half = 0; half < kHalves; ++half) {
      const __mmask32 children = _mm512_cmpeq_epi16_mask(wanted[half], id);
      parents[half] = _mm512_mask_set1_epi16(parents[half], children, node);
    }
  }
  const auto bytes = [&](int half) { return _mm512_maskz_cvtepi16_epi8(-1, parents[half]); };
  return _mm512_inserti32x8(_mm512_castsi256_si512(bytes(0)), bytes(kHalves - 1), 1);
}

template <int kHalves>
bool build_tree(const sglang::Selection& selection, int groups, bool* __restrict mask,
                const sglang::TreeIndices& tree) {
  const int nodes = selection.nodes;
  const uint64_t live = lanes_below(nodes);
  const __m512i found = find_parents<kHalves>(selection, groups), numbers = node_numbers();
  if ((_mm512_cmplt_epu8_mask(found, numbers) & live) != live - 1) return false;
  alignas(64) uint8_t parents[kMostLanes], depths[kMostLanes] = {};
  _mm512_store_si512(parents, found);

  const __m512i ones = _mm512_set1_epi8(1);
  __m512i first = _mm512_set1_epi8(-1), next = first, number = _mm512_setzero_si512();
  uint64_t rows[kMostLanes];
  const auto write_row = [&](int node) {
    const __m512i row = _mm512_maskz_mov_epi8(rows[node], ones);
    if (nodes == 32) return void(memcpy(mask + node * 32, &row, 32));  // crosses no cache line
    _mm512_mask_storeu_epi8(mask + node * nodes, live, row);
  };
  rows[0] = 1;
  write_row(0);
  SPECJAX_UNROLL
  for (int node = 1; node < 32 * kHalves; ++node) {
    if (node >= nodes) break;
    const uint64_t above = rows[parents[node]];
    rows[node] = above | uint64_t{1} << node;
    depths[node] = __builtin_popcountll(above);
    write_row(node);
    const __m512i parent = _mm512_set1_epi8(parents[node]);
    number = _mm512_add_epi8(number, ones);
    const __mmask64 elders = _mm512_mask_cmpeq_epi8_mask(lanes_below(node) - 1, found, parent);
    next = _mm512_mask_min_epu8(next, elders, next, number);
    first = _mm512_mask_min_epu8(first, _mm512_cmpeq_epi8_mask(numbers, parent), first, number);
  }
  write_widened(first, nodes, tree.first_child);
  write_widened(next, nodes, tree.next_sibling);
  write_widened(_mm512_load_si512(depths), nodes, tree.positions);
  return !_mm512_cmpgt_epu8_mask(_mm512_load_si512(depths), _mm512_set1_epi8(selection.depth));
}

bool small_tree(const sglang::Selection& selection, bool* mask, const sglang::TreeIndices& tree) {
  const int nodes = selection.nodes, topk = selection.topk;
  const int groups = 1 + (selection.depth - 1) * topk;
  if (nodes < 2 || nodes > kMostLanes || selection.depth < 2 || groups > kMostLanes) return false;
  if (groups * topk * topk > 1 << 15) return false;
  return (nodes <= 32 ? build_tree<1> : build_tree<2>)(selection, groups, mask, tree);
}

}  // namespace
}  // namespace specjax
