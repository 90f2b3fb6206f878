// The steps between the outer block's matrix products, for inference in float32 or bfloat16.
#include <algorithm>
#include <cmath>

#include "simd.h"

namespace {

constexpr int QUERIES = 16;
using BFloat16 = uint16_t;

inline void convert(float from, float& to) { to = from; }
inline void convert(BFloat16 from, float& to) {
  uint32_t bits = uint32_t(from) << 16;
  std::memcpy(&to, &bits, 4);
}
inline void convert(float from, BFloat16& to) {  // to the nearest, ties to even
  uint32_t bits;
  std::memcpy(&bits, &from, 4);
  to = from != from ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class From, class To>
void copy_rows(const From* __restrict from, int64_t from_stride, To* __restrict to, int64_t to_stride, int rows,
               int columns) {
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < columns; j++) convert(from[i * from_stride + j], to[i * to_stride + j]);
}

// As in the inner block each lane is one query, 16 at a time.
// qkv is (batch, tokens, 3, heads, dim). out is (batch, queries, heads, dim), for the first `queries` tokens.
template <class T>
void attend(const T* qkv, T* out, int batch, int tokens, int queries, int heads, int dim, int threads) {
  const int width = padded(dim), keys = padded(tokens), blocks = padded(queries) / QUERIES;
  const int64_t d = heads * dim;
#pragma omp parallel num_threads(threads)
  {
    Buffer k(keys * width), v(keys * width), scores(keys * QUERIES);
    Buffer by_token(QUERIES * width), by_channel(QUERIES * width);
    int64_t loaded = -1;
#pragma omp for schedule(static)
    for (int64_t task = 0; task < int64_t(batch) * heads * blocks; task++) {
      const int64_t pair = task / blocks, image = pair / heads, head = pair % heads;
      const T* q = qkv + image * tokens * 3 * d + head * dim;
      if (std::exchange(loaded, pair) != pair) {
        copy_rows(q + d, 3 * d, &v[0], width, tokens, dim);
        for (int j = 0; j < keys; j += 16) transpose(v + j * width, width, 16, width, k + j * width, 16);
        copy_rows(q + 2 * d, 3 * d, &v[0], width, tokens, dim);
      }
      const int first = task % blocks * QUERIES, count = std::min(QUERIES, queries - first);
      copy_rows(q + first * 3 * d, 3 * d, &by_token[0], width, count, dim);
      transpose(by_token, width, QUERIES, width, by_channel, QUERIES);
      for (int j = 0; j < keys; j += 16)
        multiply<1>({scores + j * QUERIES, QUERIES, 16, QUERIES, k + j * width, 16, by_channel, QUERIES, dim});
      Vec share[QUERIES / LANES];
      for (int l = 0; l < QUERIES; l += LANES)
        share[l / LANES] = softmax_numerators(scores + l, tokens, QUERIES, 1.f / std::sqrt(float(dim)));
      multiply<1>({by_channel, QUERIES, width, QUERIES, v, width, scores, QUERIES, tokens});
      for (int i = 0; i < width * QUERIES; i += LANES)
        store(by_channel + i, load(by_channel + i) * share[i % QUERIES / LANES]);
      transpose(by_channel, QUERIES, width, QUERIES, by_token, width);
      copy_rows(&by_token[0], width, out + (image * queries + first) * d + head * dim, d, count, dim);
    }
  }
}

template <class Term>
float mean_of(const float* row, int width, Term term) {
  Vec sums{};
  float total = 0;
  int j = 0;
  for (; j + LANES <= width; j += LANES) sums += term(load(row + j));
  for (; j < width; j++) total += term(row[j]);
  for (int l = 0; l < LANES; l++) total += sums[l];
  return total / width;
}

template <class T>
void normalize_rows(const float* __restrict x, T* __restrict out, int64_t rows, int width, float eps, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < rows; i++) {
    const float* row = x + i * width;
    const float mean = mean_of(row, width, [](auto v) { return v; });
    const float scale = 1.f / std::sqrt(mean_of(row, width, [=](auto v) { return (v - mean) * (v - mean); }) + eps);
    for (int j = 0; j < width; j++) convert((row[j] - mean) * scale, out[i * width + j]);
  }
}

}  // namespace

extern "C" void normalize(const float* x, void* out, int is_bfloat16, int64_t rows, int width, float eps, int threads) {
  if (is_bfloat16) normalize_rows(x, (BFloat16*)out, rows, width, eps, threads);
  else normalize_rows(x, (float*)out, rows, width, eps, threads);
}

extern "C" void attention(const void* qkv, void* out, int is_bfloat16, int batch, int tokens, int queries, int heads,
                          int dim, int threads) {
  if (is_bfloat16) attend((const BFloat16*)qkv, (BFloat16*)out, batch, tokens, queries, heads, dim, threads);
  else attend((const float*)qkv, (float*)out, batch, tokens, queries, heads, dim, threads);
}
