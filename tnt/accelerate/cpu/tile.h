// The heart of every large product: a few rows of x times one panel of the weight, with the sums in registers.
#pragma once

#include "functions.h"

namespace {

constexpr int TALL = 6, WIDE = LANES == 16 ? 4 : 2;  // a tile of sums, which fills the registers
constexpr int PANEL = WIDE * LANES;                  // output channels; a packed weight is (panels, depth, PANEL)

// What each 32-bit word of x and of a panel holds: one float32, two bfloat16, two int16, or four bytes.
// Depths count words. Mirrors Format in panels.py.
enum Format { FLOAT32, BFLOAT16, INT16, BYTES };

#if defined(__AVX512F__)
#define VNNI "vpdpbusd"
#elif defined(__AVX2__) && __has_include(<avxvnniintrin.h>)
#define VNNI "%{vex%} vpdpbusd"
#endif

// In each lane, adds the products of the parts of x and of the weights. Integer sums are int32, and exact.
template <Format FORMAT>
inline void multiply_add(Vec& sum, Vec x, Vec weights) {
  if constexpr (FORMAT == FLOAT32) {
    fused_add(sum, x, weights);
  } else if constexpr (FORMAT == BFLOAT16) {
    fused_add_pairs(sum, x, weights);
  } else if constexpr (FORMAT == INT16) {  // vpmaddubsw would take bytes, but it saturates
#ifdef __AVX2__
    Vec pairs;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x), "v"(weights));
#else
    for (int up : {0, 16})
      sum = (Vec)((Ints)sum + ((Ints)((Bits)x << up) >> 16) * ((Ints)((Bits)weights << up) >> 16));
#endif
  } else {  // the bytes of x are unsigned
#ifdef VNNI
    asm(VNNI " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
#else
    for (int up : {0, 8, 16, 24})
      sum = (Vec)((Ints)sum + (Ints)((Bits)x << up >> 24) * ((Ints)((Bits)weights << up) >> 24));
#endif
  }
}

// To the nearest, ties to even. It needs AVX-512 with bfloat16, which the caller checks.
inline void store_bfloat16(BFloat16* to, Vec value) {
#ifdef __AVX512F__
  BFloat16 halves __attribute__((vector_size(2 * LANES)));
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
  std::memcpy(to, &halves, sizeof halves);
#endif
}

// Where a product's sums go, and what is done to them on the way. Mirrors _Result in panels.py.
struct Result {
  void* out;  // (rows, width), in float32, or in bfloat16 with `narrow`
  int64_t width;
  const float *bias, *residual;  // (width), and (rows, width) or null
  int gelu, narrow;
  const float *row_steps, *column_steps;  // an integer sum is worth the product of the two
  const float* offsets;                   // (width) of int32, at which sums of BYTES start
};

// Some rows of x, and the panel that they meet.
struct Operands {
  const float *x, *panel;
  const float* upcoming;  // fetched into the cache meanwhile
  int64_t depth;
};

// With 16 registers there is none to spare, so the compiler must not allot them with the epilogue in view.
#ifdef __AVX512F__
#define APART inline __attribute__((always_inline))
#else
#define APART __attribute__((noinline))
#endif

// The sums begin at `start`, which is one row, or at 0 if that is null.
template <Format FORMAT, int ROWS>
APART void accumulate(const Operands& t, const float* start, Vec* __restrict out) {
  Vec sums[ROWS * WIDE];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) sums[i] = start ? load(start + i % WIDE * LANES) : Vec{};
  const auto step = [&](int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * WIDE; i++) {
      const Vec weights = load(t.panel + k * PANEL + i % WIDE * LANES);
      multiply_add<FORMAT>(sums[i], splat_word(t.x + i / WIDE * t.depth + k), weights);
    }
  };
  int64_t k = 0;
  if constexpr (LANES < 16)  // steps are short here, so they share the prefetch and the loop's own work
    for (; k + 4 <= t.depth; k += 4) {
      __builtin_prefetch(t.upcoming + 2 * k, 0, 2);
      step(k), step(k + 1), step(k + 2), step(k + 3);
    }
#pragma GCC unroll 2
  for (; k < t.depth; k++) {
    __builtin_prefetch(t.upcoming + 2 * k, 0, 2);
    step(k);
  }
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) out[i] = sums[i];
}

template <Format FORMAT, int ROWS>
inline void multiply_tile(const Operands t, const Result& result, int64_t row, int64_t column, int64_t rows_left) {
  if constexpr (ROWS > 1)
    if (rows_left < ROWS) return multiply_tile<FORMAT, ROWS - 1>(t, result, row, column, rows_left);
  constexpr bool INTEGERS = FORMAT == INT16 || FORMAT == BYTES;
  const int64_t width = result.width, corner = row * width + column;
  if constexpr (LANES < 16)
    for (int r = 0; r < ROWS; r++) {
      __builtin_prefetch((float*)result.out + corner + r * width, 1);
      if (result.residual) __builtin_prefetch(result.residual + corner + r * width);
    }
  Vec sums[ROWS * WIDE];
  const float* start = FORMAT == BYTES ? result.offsets : result.bias;
  accumulate<FORMAT, ROWS>(t, FORMAT == INT16 ? nullptr : start + column, sums);

  const Result to = result;
  if constexpr (INTEGERS) {
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * WIDE; i++) {
      const int64_t j = column + i % WIDE * LANES;
      const Vec value = __builtin_convertvector((Ints)sums[i], Vec) * load(to.column_steps + j);
      sums[i] = value * to.row_steps[row + i / WIDE] + load(to.bias + j);
    }
  }
  if (to.gelu) {
    constexpr int N = ROWS * WIDE % TOGETHER ? WIDE : TOGETHER;
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * WIDE; i += N) gelu<N>(sums + i);
  }
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) {
    const int64_t at = corner + i / WIDE * width + i % WIDE * LANES;
    const Vec value = to.residual ? sums[i] + load(to.residual + at) : sums[i];
    if (LANES == 16 && FORMAT != FLOAT32 && to.narrow) store_bfloat16((BFloat16*)to.out + at, value);
    else store((float*)to.out + at, value);
  }
}

}  // namespace
