// Weights that are codes, with a scale and a zero point for each column and group of inputs.
//
// A block's header has a 32-bit word for each group and column: the FP32 scale, with the zero point in its lowest
// bits. Scales that were stored in 16 bits have nothing there, and the others lose less than 2^-16 of their size.
//
// A row's activations are cut into segments, none of which crosses a group. Each segment is summed by itself:
//
//     sums += weight scale * segment scale * (sum((code - CENTER) * x) + (CENTER - zero point) * sum(x))
#pragma once

#include <algorithm>

#include "float_formats.h"

struct Segment {
  float scale;
  float sum;      // of the activations as they are encoded
  int32_t starts[2];  // what each lane's running sum starts from, in each run of inputs
};

// What most quantized formats have in common.
template <int CODE_BITS>
struct Codes {
  using Stored = uint8_t;
  static constexpr bool QUANTIZED = true, IS_FP4 = false;
  static constexpr bool TAKES_OUTLIERS = false;  // if so, `read_input` gives the weights that one of them meets
  static constexpr int BITS = CODE_BITS, CENTER = 0;
  static constexpr int MAX_SCALED = K_BLOCK;  // activations that may share a scale: one segment, or several
  static constexpr int RUN = 0;  // if set, a running sum holds only this many inputs, and a segment up to two runs
  static constexpr bool SHARES_UNPACKING = false;  // whether a block's first tile keeps what `read` yields for the others
  static constexpr uint32_t ZERO_MASK = (1 << BITS) - 1;
  // `read` yields the codes of the two halves of the columns times these.
  static constexpr float GAINS[2] = {1, 1};

  static INLINE F32 start(const Segment&, int) { return F32{}; }
  static INLINE F32 total(F32 sum) { return sum; }
};

// The scale that turns x into integers in [-limit, limit].
INLINE float integer_scale(const float* x, int count, float limit) {
  F32 largest = splat(1e-30f);
  for (int k = 0; k < count; k += LANES) largest = max(abs(load<F32>(x + k)), largest);
  return max_lanes(largest) / limit;
}

// Writes x / scale as integers, and returns four sums of them: by their place modulo 4.
template <class Vector>
INLINE auto round_to_integers(const float* x, int count, float scale, void* out) {
  const float inverse = 1 / scale;
  I32 sums{};
  for (int k = 0; k < count; k += LANES) {
    const I32 rounded = round_to_int(load<F32>(x + k) * inverse);
    store(static_cast<Vector*>(out) + k / LANES, __builtin_convertvector(rounded, Vector));
    sums += rounded;
  }
  return fold_to_four<int32_t>(sums, [](auto a, auto b) { return a + b; });
}

// Activations become 16-bit integers: as fast as 8 bits on AVX2, and outliers cost no accuracy.
struct Int8Weights : Codes<8> {
  using Word = int32_t;
  using Operand = I32;
  using Sum = I32;
  static constexpr int K_STEP = 2, CENTER = 128;
  static constexpr int MAX_SEGMENT = 256;  // 256 * 128 * 32767 < 2^31

  static INLINE void put(Stored* steps, int k, int column, Stored code) { steps[paired_index(k, column)] = code - CENTER; }
  static INLINE void read(const Stored* steps, int step, I32& a, I32& b) {
    a = widen(load<I8Pairs>(steps + 2 * step * PANEL));
    b = widen(load<I8Pairs>(steps + 2 * step * PANEL + PANEL));
  }
  static INLINE I32 start(const Segment&, int) { return fresh_sum(); }
  static INLINE I32 dot(I32 weights, I32Factor word, I32 sum) { return dot_int16(weights, word, sum); }
  static INLINE F32 total(I32 sum) { return sum_to_float(sum); }
  static INLINE float scale_of(const float* x, int count) { return integer_scale(x, count, 32767); }
  static INLINE Segment encode(const float* x, int count, float scale, Word* words) {
    const auto four = round_to_integers<I16>(x, count, scale, words);
    return {scale, float(four[0] + four[1] + four[2] + four[3]), {}};
  }
};

// A byte holds the codes of columns c and c + LANES, and a lane holds those of four inputs.
struct Nibbles : Codes<4> {
  static INLINE void put(Stored* steps, int k, int column, Stored code) {
    steps[(k / 4 * LANES + column % LANES) * 4 + k % 4] |= code << column / LANES * 4;
  }
  // The codes of input k, for one half of the columns.
  static INLINE U32 codes_of(const Stored* steps, unsigned k, int half) {
    return masked<0x0f>(load<U32>(steps + k / 4 * sizeof(U32)) >> (k % 4 * 8 + half * 4));
  }
};

// Activations become 8-bit integers.
struct Int4Weights : Nibbles {
  using Word = int32_t;
  using Operand = I32;
  using Sum = I32;
  static constexpr int K_STEP = 4, MAX_SCALED = 128, MAX_SEGMENT = MAX_SCALED;
  static constexpr bool TAKES_OUTLIERS = true;
  static INLINE F32 total(I32 sum) { return sum_to_float(sum); }

#if defined(ISA_AVX2)
  static constexpr bool SHARES_UNPACKING = true;  // with only six rows in a tile, unpacking takes a tenth of its time
#endif

#if defined(ISA_VNNI)
  static constexpr float GAINS[2] = {1, 16};  // the upper nibbles stay where they are
  static INLINE U32 upper_nibbles(U32 both) { return masked<0xf0f0f0f0>(both); }
  static INLINE I32 start(const Segment&, int) { return fresh_sum(); }
#elif defined(ISA_DOTPROD)
  // SDOT reads a byte as signed, so the upper nibbles must move down.
  static INLINE U32 upper_nibbles(U32 both) { return (U32)vshrq_n_u8((uint8x16_t)both, 4); }
  static INLINE I32 start(const Segment&, int) { return fresh_sum(); }
#else
  // The sums are 16 bits wide, each over half a run. They start from -CENTER * sum(x), so that, however they
  // wrap around on the way, they end within 32 * 8 * 127 < 2^15 of zero.
  static constexpr int CENTER = 8, RUN = 64;
  static INLINE U32 upper_nibbles(U32 both) { return masked<0x0f0f0f0f>(both >> 4); }
  static INLINE I32 start(const Segment& segment, int run) { return splat(segment.starts[run]); }
#endif

  static INLINE void read(const Stored* steps, int step, I32& a, I32& b) {
    const U32 both = load<U32>(steps + step * sizeof(U32));
    a = (I32)masked<0x0f0f0f0f>(both);
    b = (I32)upper_nibbles(both);
  }
  static INLINE void read_input(const uint8_t* group, const Stored* steps, unsigned k, F32& a, F32& b) {
    const auto weights = [&](int half) {
      const U32 header = load<U32>(group + half * sizeof(U32));
      return to_float((I32)(codes_of(steps, k, half) - masked<ZERO_MASK>(header))) * (F32)masked<~ZERO_MASK>(header);
    };
    a = weights(0), b = weights(1);
  }
  static INLINE I32 dot(I32 weights, I32Factor word, I32 sum) { return dot_bytes(weights, word, sum); }
  static INLINE float scale_of(const float* x, int count) { return integer_scale(x, count, 127); }
  static INLINE Segment encode(const float* x, int count, float scale, Word* words) {
    constexpr int STRIDE = RUN ? RUN : MAX_SEGMENT;
    Segment segment{scale, 0, {}};
    for (int k = 0; k < count; k += STRIDE) {
      const auto four = round_to_integers<I8>(x + k, std::min(STRIDE, count - k), scale, words + k / K_STEP);
      const int first = four[0] + four[1], last = four[2] + four[3];
      segment.sum += first + last;
      segment.starts[k / STRIDE] = int32_t(uint16_t(-CENTER * first) | uint32_t(-CENTER * last) << 16);
    }
    return segment;
  }
};

// For activations that are not rounded to integers.
template <class Activations>
struct Unscaled : Activations {
  static INLINE float scale_of(const float*, int) { return 1; }
  static INLINE Segment encode(const float* x, int count, float, typename Activations::Word* words) {
    Activations::encode(x, count, words);
    F32 sums{};
    for (int k = 0; k < count; k += LANES) sums += load<F32>(x + k);
    return {1, sum_lanes(sums), {}};
  }
};

struct Int8WeightsOnFloats : Codes<8>, Unscaled<FloatActivations> {
  static constexpr int CENTER = 128;
  static INLINE void put(Stored* steps, int k, int column, Stored code) { Int8Weights::put(steps, k, column, code); }
  static INLINE void read(const Stored* steps, int step, F32& a, F32& b) {
    I32 left, right;
    Int8Weights::read(steps, step / 2, left, right);
    a = to_float(one_of_pairs(left, step % 2));
    b = to_float(one_of_pairs(right, step % 2));
  }
};

struct Int4WeightsOnFloats : Nibbles, Unscaled<FloatActivations> {
  static constexpr float GAINS[2] = {1, 16};
  static INLINE void read(const Stored* steps, int step, F32& a, F32& b) {
    const U32 both = load<U32>(steps + step / 4 * sizeof(U32)) >> step % 4 * 8;
    a = to_float((I32)masked<0x0f>(both));
    b = to_float((I32)masked<0xf0>(both));
  }
};

#if defined(ISA_BF16)
struct Float8Weights : Codes<8>, Unscaled<Bfloat16Activations> {
  static constexpr uint32_t ZERO_MASK = 0;
  static INLINE void put(Stored* steps, int k, int column, Stored code) { steps[paired_index(k, column)] = code; }
  static INLINE void read(const Stored* steps, int step, I32& a, I32& b) {
    a = to_bfloat16(load<I8Pairs>(steps + 2 * step * PANEL));
    b = to_bfloat16(load<I8Pairs>(steps + 2 * step * PANEL + PANEL));
  }

 private:
  static INLINE I32 to_bfloat16(I8Pairs codes) {
    constexpr U16Pairs SUBNORMALS = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const U16Pairs bits = (U16Pairs)widen(codes), normal = (bits << 4 & 0x7f0) + ((127 - 7) << 7);
    const U16Pairs subnormal = (U16Pairs)_mm512_permutexvar_epi16((__m512i)bits, (__m512i)SUBNORMALS);
    return (I32)(((bits & 0x78) == 0 ? subnormal : normal) | (bits & 0x8000));
  }
};
#else
struct Float8Weights : Codes<8>, Unscaled<FloatActivations> {
  static constexpr uint32_t ZERO_MASK = 0;
  static constexpr float GAINS[2] = {1 / Float8E4M3::READ_SCALE, 1 / Float8E4M3::READ_SCALE};
  static INLINE void put(Stored* steps, int k, int column, Stored code) { steps[k * PANEL + column] = code; }
  static INLINE void read(const Stored* steps, int step, F32& a, F32& b) { FloatWeights<Float8E4M3>::read(steps, step, a, b); }
};
#endif
