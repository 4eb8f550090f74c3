// The AVX-512 instructions that the kernels name, in scalar code after Intel's descriptions of them.
// With these, the 16-lane layouts and the 12-row tiles are tested on processors that lack AVX-512.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define EMULATED_INTRINSICS
#define ADD_INTO(sum, instruction, a, b) sum = instruction(sum, a, b)
#define MULTIPLY_AND_ADD_INTO(sum, multiply, add, a, b, products) sum = add(sum, products = multiply(a, b))
#define EMULATED inline __attribute__((noinline))

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = int16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m128i = int8_t __attribute__((vector_size(16)));
using UnsignedWords = uint16_t __attribute__((vector_size(64)));
using SignedBytes = int8_t __attribute__((vector_size(64)));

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

EMULATED __m256i _mm256_cvtepi8_epi16(__m128i a) { return __builtin_convertvector(a, __m256i); }

EMULATED __m128i _mm_loadu_si128(const void* from) {
  __m128i out;
  std::memcpy(&out, from, sizeof out);
  return out;
}

EMULATED __m512i _mm512_cvtepu8_epi32(__m128i a) { return __builtin_convertvector(a, __m512i) & 0xff; }

EMULATED __m512i _mm512_broadcast_i32x4(__m128i a) {
  SignedBytes out{};
  for (int i = 0; i < 64; i++) out[i] = a[i % 16];
  return (__m512i)out;
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indexes) {
  SignedBytes out = (SignedBytes)indexes;
  for (int i = 0; i < 64; i++) out[i] = out[i] < 0 ? 0 : ((SignedBytes)table)[i / 16 * 16 + out[i] % 16];
  return (__m512i)out;
}

EMULATED __m512i _mm512_permutexvar_epi16(__m512i indexes, __m512i table) {
  UnsignedWords out = (UnsignedWords)indexes;
  for (int i = 0; i < 32; i++) out[i] = ((UnsignedWords)table)[out[i] & 31];
  return (__m512i)out;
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

EMULATED __m512i vpaddd(__m512i a, __m512i b) { return a + b; }

EMULATED __m512i vpaddw(__m512i a, __m512i b) { return (__m512i)((UnsignedWords)a + (UnsignedWords)b); }

EMULATED __m512i vpmaddubsw(__m512i a, __m512i b) {
  const SignedBytes x = (SignedBytes)a, y = (SignedBytes)b;
  __m512bh out{};
  for (int i = 0; i < 32; i++)
    out[i] = std::clamp(uint8_t(x[2 * i]) * y[2 * i] + uint8_t(x[2 * i + 1]) * y[2 * i + 1], -32768, 32767);
  return (__m512i)out;
}

EMULATED __m512i vpdpbusd(__m512i sum, __m512i a, __m512i b) {
  const SignedBytes x = (SignedBytes)a, y = (SignedBytes)b;
  for (int i = 0; i < 64; i++) sum[i / 4] += uint8_t(x[i]) * y[i];
  return sum;
}

// The upper element of each pair first, each with a rounding of its own.
EMULATED __m512 vdpbf16ps(__m512 sum, __m512i a, __m512i b) {
  sum = _mm512_fmadd_ps((__m512)(a & ~0xffff), (__m512)(b & ~0xffff), sum);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sum);
}
