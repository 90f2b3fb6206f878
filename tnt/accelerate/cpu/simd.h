// Portable vector arithmetic, in the vector extensions of GCC and Clang.
// setup.py compiles it once per instruction set; only the number of lanes differs.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));  // Clang needs a typedef here

inline Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value; }
inline Vec splat(float value) { return value - Vec{}; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
constexpr int padded(int count) { return (count + 15) / 16 * 16; }

// Zeroed, aligned floats with a spare vector at the end, so that a last partial vector may overrun.
struct Buffer {
  explicit Buffer(size_t floats) : vectors(floats / LANES + 2) {}
  operator float*() { return reinterpret_cast<float*>(vectors.data()); }
  operator const float*() const { return reinterpret_cast<const float*>(vectors.data()); }
  std::vector<Vec> vectors;
};

// e^x for x <= 0, as 2^n e^r. NaN stays NaN. Below e^-60 it is 0, which keeps slow denormals away.
inline Vec exp_negative(Vec x) {
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  Vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -60.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// GELU and its slope. The normal tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8.
inline Vec gelu(Vec x, Vec& slope) {
  Vec density = exp_negative(x * x * -0.5f) * 0.39894228f;
  Vec t = 1.f / (1.f + 0.2316419f * (Vec)((Bits)x & 0x7fffffff));
  Vec series = splat(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) series = series * t + term;
  Vec tail = density * t * series;
  Vec below = x < 0.f ? tail : 1.f - tail;
  slope = below + x * density;
  return x * below;
}

// Exponentiates `count` vectors in place, less each lane's maximum. Returns one over each lane's sum.
inline Vec softmax_numerators(float* scores, int count, int stride, float scale) {
  Vec top = load(scores), sum{};
  for (int i = 1; i < count; i++) top = larger(top, load(scores + i * stride));
  for (int i = 0; i < count; i++) {
    Vec weight = exp_negative((load(scores + i * stride) - top) * scale);
    store(scores + i * stride, weight);
    sum += weight;
  }
  return 1.f / sum;
}

template <int FIRST, int... I>
inline Vec interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + I / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{(FIRST + I / 2 + I % 2 * LANES)...});
#endif
}

// to[j][i] = from[i][j], in whole squares of LANES, so both sides need room for their padding.
// Squares go last to first: where a row of `to` overruns into the next, a later store mends it.
inline void transpose(const float* from, int from_stride, int rows, int columns, float* to, int to_stride) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  for (int i = (rows - 1) / LANES * LANES; i >= 0; i -= LANES)
    for (int j = 0; j < columns; j += LANES) {
      Vec square[LANES], next[LANES];
#pragma GCC unroll 16
      for (int k = 0; k < LANES; k++) square[k] = load(from + (i + k) * from_stride + j);
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 16
        for (int k = 0; k < LANES / 2; k++) {
          next[2 * k] = interleave<0>(square[k], square[k + LANES / 2], lanes);
          next[2 * k + 1] = interleave<LANES / 2>(square[k], square[k + LANES / 2], lanes);
        }
#pragma GCC unroll 16
        for (int k = 0; k < LANES; k++) square[k] = next[k];
      }
#pragma GCC unroll 16
      for (int k = 0; k < LANES; k++) store(to + (j + k) * to_stride + i, square[k]);
    }
}

// A matrix product, out[r][l] = start + sum over k < depth of a[r * A_ROW + k * a_step] * b[k][l].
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

template <int A_ROW, int TILE>
void multiply_tiles(const Product p) {
  for (int l = 0; l < p.width; l += LANES)
    for (int first = 0; first < p.rows; first += TILE) {
      float* out = p.out + first * p.out_stride + l;
      const float *a = p.a + first * A_ROW, *b = p.b + l;
      Vec sums[TILE];  // stays in registers
#pragma GCC unroll 16
      for (int r = 0; r < TILE; r++) sums[r] = p.bias ? splat(p.bias[first + r]) : Vec{};
      for (int k = 0; k < p.depth; k++, a += p.a_step, b += p.b_stride) {
        Vec row = load(b);
#pragma GCC unroll 16
        for (int r = 0; r < TILE; r++) sums[r] += a[r * A_ROW] * row;
      }
#pragma GCC unroll 16
      for (int r = 0; r < TILE; r++, out += p.out_stride) store(out, p.add ? load(out) + sums[r] : sums[r]);
    }
}

template <int A_ROW>
inline void multiply(const Product& p) {
  if (p.rows % 16 == 0 && LANES == 16) return multiply_tiles<A_ROW, 16>(p);  // it has 32 registers
  if (p.rows % 12 == 0) return multiply_tiles<A_ROW, 12>(p);
  if (p.rows % 10 == 0) return multiply_tiles<A_ROW, 10>(p);
  if (p.rows % 8 == 0) return multiply_tiles<A_ROW, 8>(p);
  if (p.rows % 6 == 0) return multiply_tiles<A_ROW, 6>(p);
  if (p.rows % 4 == 0) return multiply_tiles<A_ROW, 4>(p);
  multiply_tiles<A_ROW, 1>(p);
}

}  // namespace
