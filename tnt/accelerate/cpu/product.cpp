// A linear layer for inference, with its weight packed in panels. With one image each weight comes from memory and
// is used only briefly, so the next panel is fetched while this one is multiplied.
#include "threads.h"
#include "tile.h"

#ifdef VNNI
#include <cpuid.h>
#endif

namespace {

// Turns each row of four bytes per lane into two rows of int16: the even bytes, then the odd ones.
void widen(const float* bytes, int rows, float* to) {
  using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
  using Unsigned = uint16_t __attribute__((vector_size(4 * LANES)));
  for (int k = 0; k < rows; k++)
    for (int j = 0; j < PANEL; j += LANES) {
      const Vec words = load(bytes + k * PANEL + j);
      store(to + 2 * k * PANEL + j, (Vec)((Shorts)((Unsigned)words << 8) >> 8));
      store(to + (2 * k + 1) * PANEL + j, (Vec)((Shorts)words >> 8));
    }
}

// The rows go in blocks, each of which meets every panel while it stays in the second-level cache.
struct Blocks {
  Blocks(int64_t rows, int depth) : rows(rows) {
    constexpr int WORDS = 32 * 1024;  // a quarter of a 512 KB cache
    const int most = (LANES == 16 ? 40 : std::clamp(WORDS / depth / TALL, 8, 40)) * TALL;
    count = (rows + most - 1) / most;
  }
  int64_t start(int64_t block) const {
    const int64_t even = rows * block / count;
    return LANES == 16 || block == count ? even : even / TALL * TALL;
  }
  int64_t rows, count;
};

template <Format FORMAT>
void multiply_packed(const float* x, const float* weight, const Result& result, int64_t rows, int depth, int threads) {
  const Blocks blocks(rows, depth);
  const int64_t panels = result.width / PANEL, size = (FORMAT == INT16 ? depth / 2 : depth) * PANEL;
  balanced_for(blocks.count * panels, 1, threads, [&](int64_t task, int64_t last) {
    Buffer widened(FORMAT == INT16 ? 2 * size : 0);
    for (; task < last; task++) {
      const int64_t p = task % panels, first = blocks.start(task / panels), end = blocks.start(task / panels + 1);
      const float *panel = weight + p * size, *next = weight + (p + 1) % panels * size;
      if constexpr (FORMAT == INT16) widen(std::exchange(panel, widened), depth / 2, widened);
      for (int64_t row = first; row < end; row += TALL) {
        const float* upcoming = next + (row - first) / TALL * 2 * depth % size;  // a tile fetches 2 words per step
        multiply_tile<FORMAT, TALL>({x + row * depth, panel, upcoming, depth}, result, row, p * PANEL, end - row);
      }
    }
  });
}

}  // namespace

extern "C" int panel_width() { return PANEL; }

// Whether this build can multiply BYTES on this processor.
extern "C" int takes_bytes() {
#ifdef VNNI
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (LANES == 16) return c >> 11 & 1;                                      // AVX-512 VNNI
  return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;  // AVX-VNNI
#else
  return LANES == 4;  // slowly, in portable code, which shows what the instruction must do
#endif
}

// x is (rows, depth) words. For INT16 the weight is still in bytes.
extern "C" void product(const float* x, const float* weight, const Result* result, int format, int64_t rows, int depth,
                        int threads) {
  switch (format) {
    case FLOAT32: return multiply_packed<FLOAT32>(x, weight, *result, rows, depth, threads);
    case INT16: return multiply_packed<INT16>(x, weight, *result, rows, depth, threads);
    case BYTES: return multiply_packed<BYTES>(x, weight, *result, rows, depth, threads);
#ifdef __AVX512F__
    case BFLOAT16: return multiply_packed<BFLOAT16>(x, weight, *result, rows, depth, threads);
#endif
  }
}
