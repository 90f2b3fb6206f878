// GELU and softmax. Each is a long chain of dependent steps, so N vectors take every step together, and overlap.
#pragma once

#include "simd.h"

namespace {

constexpr int TOGETHER = 4;
constexpr float LOG2_E = 1.44269504f;

// The terms come highest power first.
template <int N, int TERMS>
inline void polynomial(const Vec (&x)[N], const float (&terms)[TERMS], Vec (&out)[N]) {
  for (int i = 0; i < N; i++) out[i] = splat(terms[0]);
#pragma GCC unroll 8
  for (int k = 1; k < TERMS; k++)
    for (int i = 0; i < N; i++) out[i] = out[i] * x[i] + terms[k];
}

// 2^x for x <= 0, as 2^n 2^r, within 2e-7 of its size. NaN stays NaN. Below 2^-86 it is 0, to keep slow denormals away.
template <int N>
inline void exp2_negative(Vec (&x)[N]) {
  Vec shifted[N], r[N], series[N];
  for (int i = 0; i < N; i++) shifted[i] = x[i] + (ROUNDER + 127), r[i] = x[i] - (shifted[i] - (ROUNDER + 127));
  polynomial(r, {1.326474226e-3f, 9.671517976e-3f, 5.550733757e-2f, 2.402224200e-1f, 6.931469776e-1f, 1.f}, series);
  for (int i = 0; i < N; i++) x[i] = x[i] < -86.f ? Vec{} : series[i] * (Vec)((Bits)shifted[i] << 23);
}

// GELU is max(x, 0) less |x| times the normal tail beyond |x|. Here the tail is a fitted polynomial to the power
// of -16, which needs no exponential. The result is within 6e-7.
template <int N>
inline void gelu(Vec* x) {
  constexpr float ROOT[] = {6.562961821e-6f, 4.365641101e-5f, 6.095819537e-5f, 3.395136584e-3f,
                            2.209296258e-2f, 5.207179120e-2f, 1.044273898f};
  Vec size[N], power[N];
  for (int i = 0; i < N; i++) size[i] = (Vec)smaller((Ints)magnitude(x[i]), (Ints)splat(8.f));  // ordered as bits are
  polynomial(size, ROOT, power);
  for (int k = 0; k < 4; k++)
    for (int i = 0; i < N; i++) power[i] *= power[i];
  for (int i = 0; i < N; i++) x[i] = larger(Vec{}, x[i]) - size[i] / power[i];
}

// GELU and its slope. The normal tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8.
template <int N>
inline void gelu(Vec* x, Vec* slope) {
  Vec bell[N], t[N], series[N];
  for (int i = 0; i < N; i++) t[i] = 1.f / (1.f + 0.2316419f * magnitude(x[i]));
  for (int i = 0; i < N; i++) bell[i] = x[i] * x[i] * (-0.5f * LOG2_E);
  exp2_negative(bell);
  polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}, series);
  for (int i = 0; i < N; i++) {
    const Vec density = bell[i] * 0.39894228f, tail = density * t[i] * series[i];
    const Vec below = x[i] < 0.f ? tail : 1.f - tail;
    slope[i] = below + x[i] * density;
    x[i] *= below;
  }
}

template <int N>
inline Vec exponentiate(float* scores, int stride, Vec top, float factor) {
  Vec x[N];
  for (int i = 0; i < N; i++) x[i] = (load(scores + i * stride) - top) * factor;
  exp2_negative(x);
  for (int i = 0; i < N; i++) store(scores + i * stride, x[i]);
  for (int i = 1; i < N; i++) x[0] += x[i];
  return x[0];
}

// Exponentiates `count` vectors in place, less each lane's maximum. Returns one over each lane's sum.
inline Vec softmax_numerators(float* scores, int count, int stride, float scale) {
  Vec top = load(scores), other = load(scores + (count - 1) * stride), sum{};
  for (int i = 1; i + 1 < count; i += 2) {
    top = larger(top, load(scores + i * stride));
    other = larger(other, load(scores + (i + 1) * stride));
  }
  top = larger(top, other);
  const int grouped = count / TOGETHER * TOGETHER;
  for (int i = 0; i < grouped; i += TOGETHER)
    sum += exponentiate<TOGETHER>(scores + i * stride, stride, top, scale * LOG2_E);
  for (int i = grouped; i < count; i++) sum += exponentiate<1>(scores + i * stride, stride, top, scale * LOG2_E);
  return 1.f / sum;
}

}  // namespace
