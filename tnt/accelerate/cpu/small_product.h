// Products of matrices that are already in the cache.
#pragma once

#include "simd.h"

namespace {

// out[r][l] = start + sum over k < depth of a[r * A_ROW + k * a_step] * b[k][l].
// `a` is broadcast and l runs along the lanes. The start is bias[r], or out itself with `add`, or 0.
struct Product {
  float* out;
  int out_stride, rows, width;
  const float* a;
  int a_step;
  const float* b;
  int b_stride, depth;
  const float* bias = nullptr;
  bool add = false;
};

// Rows `first` to `end` at lane l, in tiles of TALL rows and WIDE vectors, whose sums stay in registers.
// With PAIRS, each word of a and b is two bfloat16.
template <int A_ROW, int TALL, int WIDE = 1, bool PAIRS = false>
inline void multiply_tiles(const Product& p, int first, int end, int l) {
  const int64_t a_step = p.a_step, b_stride = p.b_stride, out_stride = p.out_stride;
  const int depth = p.depth;
  for (; first < end; first += TALL) {
    float* out = p.out + first * out_stride + l;
    const float *a = p.a + first * A_ROW, *b = p.b + l;
    Vec sums[TALL * WIDE];
#pragma GCC unroll 24
    for (int i = 0; i < TALL * WIDE; i++) sums[i] = p.bias ? splat(p.bias[first + i / WIDE]) : Vec{};
    for (int k = 0; k < depth; k++, a += a_step, b += b_stride) {
#pragma GCC unroll 24
      for (int i = 0; i < TALL * WIDE; i++)
        if constexpr (PAIRS) fused_add_pairs(sums[i], splat_word(a + i / WIDE * A_ROW), load(b + i % WIDE * LANES));
        else fused_add(sums[i], splat(a[i / WIDE * A_ROW]), load(b + i % WIDE * LANES));
    }
    if (p.add) {
#pragma GCC unroll 24
      for (int i = 0; i < TALL * WIDE; i++) sums[i] += load(out + i / WIDE * out_stride + i % WIDE * LANES);
    }
#pragma GCC unroll 24
    for (int i = 0; i < TALL * WIDE; i++) store(out + i / WIDE * out_stride + i % WIDE * LANES, sums[i]);
  }
}

// With 16 lanes, a row of 16 words or queries is one vector, and there are 32 registers.
template <int A_ROW>
inline void multiply_one_wide(const Product& p, int l) {
  if (p.rows % 16 == 0 && LANES == 16) return multiply_tiles<A_ROW, 16>(p, 0, p.rows, l);
  if (p.rows % 12 == 0) return multiply_tiles<A_ROW, 12>(p, 0, p.rows, l);
  if (p.rows % 10 == 0) return multiply_tiles<A_ROW, 10>(p, 0, p.rows, l);
  if (p.rows % 8 == 0) return multiply_tiles<A_ROW, 8>(p, 0, p.rows, l);
  if (p.rows % 6 == 0) return multiply_tiles<A_ROW, 6>(p, 0, p.rows, l);
  const int fours = p.rows / 4 * 4;
  multiply_tiles<A_ROW, 4>(p, 0, fours, l);
  multiply_tiles<A_ROW, 1>(p, fours, p.rows, l);
}

// Two vectors share each broadcast. The rows go in sixes, with a few fives in place of a thin last tile.
template <int A_ROW>
inline void multiply_two_wide(const Product& p, int l) {
  const int fives = std::min(padded(p.rows, 6) - p.rows, p.rows / 5) * 5, sixes = fives + (p.rows - fives) / 6 * 6;
  multiply_tiles<A_ROW, 5, 2>(p, 0, fives, l);
  multiply_tiles<A_ROW, 6, 2>(p, fives, sixes, l);
  const int pairs = sixes + (p.rows - sixes) / 2 * 2;
  multiply_tiles<A_ROW, 2, 2>(p, sixes, pairs, l);
  multiply_tiles<A_ROW, 1, 2>(p, pairs, p.rows, l);
}

template <int A_ROW>
inline void multiply(const Product p) {
  int l = 0;
  if constexpr (LANES < 16)
    for (; l + LANES < p.width; l += 2 * LANES) multiply_two_wide<A_ROW>(p, l);
  for (; l < p.width; l += LANES) multiply_one_wide<A_ROW>(p, l);
}

}  // namespace
