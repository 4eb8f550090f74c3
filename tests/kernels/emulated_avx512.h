// The AVX-512 instructions that the kernels name, in scalar code after Intel's descriptions of them.
// With these, the 16-lane layouts and the 12-row tiles are tested on processors that lack AVX-512.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define EMULATED_INTRINSICS
#define ADD_INTO(sum, instruction, a, b) sum = instruction(sum, a, b)
#define MULTIPLY_AND_ADD_INTO(sum, instruction, a, b, products) sum += products = instruction(a, b)
#define EMULATED inline __attribute__((noinline))

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = int16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512 vfmadd231ps(__m512 sum, __m512 a, __m512 b) { return _mm512_fmadd_ps(a, b, sum); }

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }

EMULATED __m512i _mm512_cvtepi8_epi16(__m256i a) {
  using Bytes = int8_t __attribute__((vector_size(32)));
  return (__m512i) __builtin_convertvector((Bytes)a, __m512bh);
}

EMULATED __m512 _mm512_cvtph_ps(__m256i a) {
  __m512 out{};
  for (int i = 0; i < 16; i++) {
    const int exponent = a[i] >> 10 & 31, fraction = a[i] & 1023;
    const float size = exponent == 31 ? NAN : exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
    out[i] = a[i] >> 15 ? -size : size;
  }
  return out;
}

EMULATED __m512i vpmaddwd(__m512i a, __m512i b) {
  const __m512bh x = (__m512bh)a, y = (__m512bh)b;
  for (int i = 0; i < 16; i++) a[i] = x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1];
  return a;
}

EMULATED __m512i vpdpwssd(__m512i sum, __m512i a, __m512i b) { return sum + vpmaddwd(a, b); }

// The upper element of each pair first, each with a rounding of its own.
EMULATED __m512 vdpbf16ps(__m512 sum, __m512i a, __m512i b) {
  sum = _mm512_fmadd_ps((__m512)(a & ~0xffff), (__m512)(b & ~0xffff), sum);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sum);
}
