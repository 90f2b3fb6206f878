// What is done to each row on its way into a product: the norm, and rounding to bfloat16 or to integers.
#include <cmath>

#include "threads.h"
#include "tile.h"

namespace {

constexpr int GRAIN = 64;  // rows

template <class Term>
inline float mean_of(const float* row, int width, Term term) {
  Vec sums[4] = {};  // four chains, which overlap
  float total = 0;
  int j = 0;
  for (; j + 4 * LANES <= width; j += 4 * LANES)
    for (int i = 0; i < 4; i++) sums[i] += term(load(row + j + i * LANES));
  for (; j + LANES <= width; j += LANES) sums[0] += term(load(row + j));
  for (; j < width; j++) total += term(row[j]);
  const Vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (int l = 0; l < LANES; l++) total += sum[l];
  return total / width;
}

template <class T>
inline void normalize_row(const float* __restrict row, T* __restrict out, int width, float eps) {
  const float mean = mean_of(row, width, [](auto v) { return v; });
  const float scale = 1.f / std::sqrt(mean_of(row, width, [=](auto v) { return (v - mean) * (v - mean); }) + eps);
  for (int j = 0; j < width; j++) convert((row[j] - mean) * scale, out[j]);
}

inline const float* widen(const BFloat16* __restrict row, float* __restrict out, int width) {
  for (int j = 0; j < width; j++) convert(row[j], out[j]);
  return out;
}

// Lanes that are GAP apart become their sum and their difference, and so for each wider gap.
template <int GAP, int... I>
inline Vec butterflies(Vec x, std::integer_sequence<int, I...> lanes) {
  if constexpr (GAP == LANES) return x;
  else return butterflies<2 * GAP>(x * Vec{(I & GAP ? -1.f : 1.f)...} + shuffle<(I ^ GAP)...>(x, x), lanes);
}

// out = hadamard(row * balance), in runs of RUN. Returns the largest size, or NaN if any is not finite.
template <int RUN>
float rotate(const float* row, const float* balance, float* out, int width) {
  constexpr int COUNT = RUN / LANES;
  Ints top{};  // sizes are ordered as their bits are, with NaN last
  for (int j = 0; j < width; j += RUN) {
    Vec run[COUNT];
#pragma GCC unroll 32
    for (int i = 0; i < COUNT; i++)
      run[i] = butterflies<1>(load(row + j + i * LANES) * load(balance + j + i * LANES), EACH_LANE);
#pragma GCC unroll 8
    for (int gap = 1; gap < COUNT; gap *= 2)
#pragma GCC unroll 32
      for (int i = 0; i < COUNT; i++)
        if (i & gap) run[i] = std::exchange(run[i - gap], run[i - gap] + run[i]) - run[i];
#pragma GCC unroll 32
    for (int i = 0; i < COUNT; i++) {
      store(out + j + i * LANES, run[i]);
      const Ints size = (Ints)magnitude(run[i]);
      top = top > size ? top : size;
    }
  }
  int32_t bits = 0;
  for (int l = 0; l < LANES; l++) bits = std::max(bits, top[l]);
  float largest;
  std::memcpy(&largest, &bits, 4);
  return std::isfinite(largest) ? largest : NAN;
}

// INT16 takes each four inputs in the order of `widen`: the even ones, then the odd ones.
template <int... I>
inline Vec evens_first(Vec x, std::integer_sequence<int, I...>) {
  return shuffle<(I / 4 * 4 + I % 2 * 2 + I / 2 % 2)...>(x, x);
}

void round_row(const float* __restrict row, float factor, int width, Format format, void* __restrict out) {
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  if (format == INT16) {
    for (int j = 0; j < width; j += LANES) {
      const Halves halves = __builtin_convertvector((Bits)(evens_first(load(row + j), EACH_LANE) * factor + ROUNDER), Halves);
      std::memcpy((uint16_t*)out + j, &halves, sizeof halves);
    }
  } else {
    for (int j = 0; j < width; j++) {
      const float rounded = row[j] * factor + ROUNDER;
      uint32_t bits;
      std::memcpy(&bits, &rounded, 4);
      ((uint8_t*)out)[j] = bits + 128;
    }
  }
}

// Mirrors _Rounding in rows.py. int8.py defines these steps in PyTorch.
struct Rounding {
  int width, padded_width, run, format, largest;
  int norm_width;  // 0 for no norm
  float eps;
  const float* balance;  // (padded_width)
};

}  // namespace

extern "C" void normalize(const float* x, void* out, int is_bfloat16, int64_t rows, int width, float eps, int threads) {
  balanced_for(rows, GRAIN, threads, [=](int64_t first, int64_t end) {
    for (int64_t i = first * width; i < end * width; i += width)
      if (is_bfloat16) normalize_row(x + i, (BFloat16*)out + i, width, eps);
      else normalize_row(x + i, (float*)out + i, width, eps);
  });
}

// Mirrors _Fusion in rows.py.
struct Fusion {
  int64_t batch, tokens, prefix;
  int width;
  float eps;
  const float *sentences, *fused, *weight, *bias;
};

// out = sentences + LayerNorm(fused). The first `prefix` tokens of each image have no row in `fused`, and get nothing.
extern "C" void add_fusion(const Fusion* fusion, float* out, int threads) {
  const Fusion f = *fusion;
  balanced_for(f.batch * f.tokens, GRAIN, threads, [=](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) {
      const float* from = f.sentences + i * f.width;
      float* __restrict to = out + i * f.width;
      if (i % f.tokens < f.prefix) {
        std::copy_n(from, f.width, to);
        continue;
      }
      normalize_row(f.fused + (i - (i / f.tokens + 1) * f.prefix) * f.width, to, f.width, f.eps);
      for (int j = 0; j < f.width; j++) to[j] = from[j] + (to[j] * f.weight[j] + f.bias[j]);
    }
  });
}

// Each row becomes integers of at most `largest` in size, plus 128 for BYTES, and `steps` gets what 1 is worth in it.
extern "C" void quantize(const void* x, int is_bfloat16, const Rounding* how, char* out, float* steps, int64_t rows,
                         int threads) {
  const Rounding r = *how;
  const auto rotation = r.run == 128 ? rotate<128> : r.run == 64 ? rotate<64> : r.run == 32 ? rotate<32> : rotate<16>;
  const int64_t row_bytes = r.padded_width * (r.format == INT16 ? 2 : 1);
  balanced_for(rows, GRAIN, threads, [=](int64_t first, int64_t end) {
    Buffer widened(r.width), whole(r.padded_width), rotated(r.padded_width);
    for (int64_t i = first; i < end; i++) {
      const float* row = is_bfloat16 ? widen((const BFloat16*)x + i * r.width, widened, r.width)
                                     : (const float*)x + i * r.width;
      if (r.norm_width) {
        for (int j = 0; j < r.width; j += r.norm_width) normalize_row(row + j, whole + j, r.norm_width, r.eps);
        row = whole;
      } else if (r.width < r.padded_width) {
        row = (float*)std::memcpy(whole, row, r.width * sizeof(float));
      }
      steps[i] = std::max(rotation(row, r.balance, rotated, r.padded_width), 1e-30f) / r.largest;  // NaN stays
      round_row(rotated, 1 / steps[i], r.padded_width, Format(r.format), out + i * row_bytes);
    }
  });
}
