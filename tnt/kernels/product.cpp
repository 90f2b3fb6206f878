// A float32 linear layer for inference. With one image each weight comes from memory and is used
// only briefly, so the next panel of weights is fetched while this one is multiplied.
#include "simd.h"

namespace {

constexpr int PANEL = 64;                            // output channels; the weight is (panels, in, PANEL)
constexpr int TALL = 6, WIDE = LANES == 16 ? 4 : 2;  // a tile of sums, which fills the registers
constexpr int BLOCK = 40 * TALL;                     // rows that meet every panel while they are in cache

enum Finish { STORE, GELU, ADD };

struct Tile {
  const float *x, *weight, *bias, *upcoming;
  float* out;
  int in, out_stride;
  Finish finish;
};

template <int ROWS>
inline void multiply_tile(const Tile t, int64_t rows_left) {
  if constexpr (ROWS > 1)
    if (rows_left < ROWS) return multiply_tile<ROWS - 1>(t, rows_left);
  Vec sums[ROWS * WIDE];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) sums[i] = load(t.bias + i % WIDE * LANES);
#pragma GCC unroll 2
  for (int k = 0; k < t.in; k++) {
    __builtin_prefetch(t.upcoming + 2 * k, 0, 2);  // a 32nd of the next panel
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * WIDE; i++)
      sums[i] += t.x[i / WIDE * t.in + k] * load(t.weight + k * PANEL + i % WIDE * LANES);
  }
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * WIDE; i++) {
    float* out = t.out + i / WIDE * t.out_stride + i % WIDE * LANES;
    Vec slope;
    store(out, t.finish == GELU ? gelu(sums[i], slope) : t.finish == ADD ? load(out) + sums[i] : sums[i]);
  }
}

}  // namespace

extern "C" void product(const float* x, const float* weight, const float* bias, float* out, int64_t rows, int in,
                        int panels, Finish finish, int threads) {
  const int64_t blocks = (rows + BLOCK - 1) / BLOCK, width = panels * PANEL;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t task = 0; task < blocks * panels; task++) {
    const int64_t block = task / panels, p = task % panels;
    const int64_t first = rows * block / blocks, end = rows * (block + 1) / blocks;
    const float *panel = weight + p * in * PANEL, *next = weight + (p + 1) % panels * in * PANEL;
    for (int64_t row = first; row < end; row += TALL)
      for (int j = 0; j < PANEL; j += WIDE * LANES) {
        const float* upcoming = next + (row - first) / TALL % 32 * 2 * in;
        float* corner = out + row * width + p * PANEL + j;
        Tile tile{x + row * in, panel + j, bias + p * PANEL + j, upcoming, corner, in, int(width), finish};
        multiply_tile<TALL>(tile, end - row);
      }
  }
}
