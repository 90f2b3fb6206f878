// A linear layer for inference. With one image each weight comes from memory and is used
// only briefly, so the next panel of weights is fetched while this one is multiplied.
#include "simd.h"

namespace {

constexpr int PANEL = 64;                            // output channels; the weight is (panels, in, PANEL)
constexpr int TALL = 6, WIDE = LANES == 16 ? 4 : 2;  // a tile of sums, which fills the registers
constexpr int BLOCK = 40 * TALL;                     // rows that meet every panel while they are in cache

// In bfloat16, each float of x and of the weight holds a pair of neighbouring inputs, and `in` counts pairs.
// With `narrow` the result is bfloat16 too.
template <bool PAIRS>
inline void multiply_add(Vec& sum, float x, Vec weights) {
#ifdef __AVX512F__
  if constexpr (PAIRS) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(splat(x)), "v"(weights));
  else
#endif
    sum += x * weights;
}

inline void store_bfloat16(uint16_t* to, Vec value) {  // to the nearest, ties to even
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  Bits bits = (Bits)value;
  bits = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  Halves halves = __builtin_convertvector(bits >> 16, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

struct Tile {
  const float *x, *weight, *bias, *upcoming;
  void* out;
  int64_t corner;
  int in, out_stride;
  bool gelu, narrow;
};

template <bool PAIRS, int ROWS>
inline void multiply_tile(const Tile t, int64_t rows_left) {
  if constexpr (ROWS > 1)
    if (rows_left < ROWS) return multiply_tile<PAIRS, ROWS - 1>(t, rows_left);
  Vec sums[ROWS * WIDE];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) sums[i] = load(t.bias + i % WIDE * LANES);
#pragma GCC unroll 2
  for (int k = 0; k < t.in; k++) {
    __builtin_prefetch(t.upcoming + 2 * k, 0, 2);  // a 32nd of the next panel
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * WIDE; i++)
      multiply_add<PAIRS>(sums[i], t.x[i / WIDE * t.in + k], load(t.weight + k * PANEL + i % WIDE * LANES));
  }
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) {
    const int64_t at = t.corner + i / WIDE * t.out_stride + i % WIDE * LANES;
    Vec slope, value = t.gelu ? gelu(sums[i], slope) : sums[i];
    if (PAIRS && t.narrow) store_bfloat16((uint16_t*)t.out + at, value);
    else store((float*)t.out + at, value);
  }
}

}  // namespace

extern "C" void product(const float* x, const float* weight, const float* bias, void* out, int64_t rows, int in,
                        int panels, int is_bfloat16, int gelu, int narrow, int threads) {
  const int64_t blocks = (rows + BLOCK - 1) / BLOCK, width = panels * PANEL;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t task = 0; task < blocks * panels; task++) {
    const int64_t block = task / panels, p = task % panels;
    const int64_t first = rows * block / blocks, end = rows * (block + 1) / blocks;
    const float *panel = weight + p * in * PANEL, *next = weight + (p + 1) % panels * in * PANEL;
    for (int64_t row = first; row < end; row += TALL)
      for (int j = 0; j < PANEL; j += WIDE * LANES) {
        const float* upcoming = next + (row - first) / TALL % 32 * 2 * in;
        const int64_t corner = row * width + p * PANEL + j;
        Tile tile{x + row * in, panel + j, bias + p * PANEL + j, upcoming, out, corner, in, int(width), !!gelu, !!narrow};
        if (is_bfloat16) multiply_tile<true, TALL>(tile, end - row);
        else multiply_tile<false, TALL>(tile, end - row);
      }
  }
}
