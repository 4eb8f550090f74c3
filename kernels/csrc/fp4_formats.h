// NVFP4 and MXFP4: E2M1 codes, with a one-byte scale for each column and group of inputs.
//
// Twice an E2M1 value is an integer from -12 to 12, so a table turns the codes into operands of the integer dot
// products. A block's header has a byte for each scale. What is left, which is the global scale
// and the factors that `read` and `read_scales` are off by, is one FP32 for each column at the start of the panel.
#pragma once

#include "quantized_formats.h"

// For each byte, which holds a code in its low nibble and nothing else: twice its value, plus OFFSET.
template <int OFFSET>
INLINE I32 doubled_e2m1(U32 codes) {
#if defined(ISA_AVX512) || defined(ISA_AVX2) || defined(__aarch64__)
  using Table = int8_t __attribute__((vector_size(16)));
  constexpr Table DOUBLED = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr Table TABLE = DOUBLED + int8_t(OFFSET);
  return look_up_bytes(&TABLE, codes);
#else
  // Without a byte shuffle, arithmetic is faster than a table.
  using Bytes = int8_t __attribute__((vector_size(LANES * 4)));
  const Bytes index = (Bytes)codes & 7, is_negative = (Bytes)codes > 7;
  const Bytes size = index + ((index - 4) & (index > 4)) + (2 & (index == 7));
  return (I32)((size ^ is_negative) - is_negative + int8_t(OFFSET));
#endif
}

// A scale is stored as the lowest five exponent bits and the highest three fraction bits of an FP32, which is 2^-105
// times its value. The sums that meet it are multiplied by SUM_GAIN first, so that the products do not underflow.
struct Nvfp4Scales {
  static constexpr int GROUP = 16, SHIFT = 20;
  static constexpr float READ_SCALE = 0x1p105f, SUM_GAIN = 0x1p80f;
  static INLINE uint8_t stored_scale(uint8_t e4m3) {
    const U8 codes = U8{} + e4m3;
    return ((U32)(Float8E4M3::read(&codes) * (Float8E4M3::READ_SCALE / READ_SCALE)))[0] >> SHIFT;
  }
};

// The smallest, 2^-127, is read as 0, like any other subnormal.
struct Mxfp4Scales {
  static constexpr int GROUP = 32, SHIFT = 23;
  static constexpr float READ_SCALE = 1, SUM_GAIN = 1;
  static INLINE uint8_t stored_scale(uint8_t e8m0) { return e8m0; }
};

template <class Scales>
struct Fp4Codes : Nibbles, Scales {
  static constexpr bool IS_FP4 = true, HAS_SHORT_GROUPS = false;
  static constexpr float OUTPUT_SCALE = Scales::READ_SCALE / Scales::SUM_GAIN / 2;
  static INLINE F32 read_scales(const uint8_t* from) { return (F32)(widen_bytes(from) << Scales::SHIFT); }
};

// Activations become 8-bit integers, with a scale for each group.
template <class Scales>
struct Fp4Weights : Fp4Codes<Scales> {
  using Word = int32_t;
  using Operand = I32;
  using Sum = I32;
  static constexpr int K_STEP = 4, MAX_SEGMENT = Scales::GROUP;
  static constexpr bool TAKES_OUTLIERS = true;
  static constexpr bool SHARES_UNPACKING = Int4Weights::SHARES_UNPACKING, HAS_SHORT_GROUPS = Scales::GROUP == K_ALIGN;

  // Only SDOT takes signed weights. Elsewhere they are made unsigned, and OFFSET * sum(x) is taken off again.
#if defined(ISA_DOTPROD)
  static constexpr int OFFSET = 0;
#else
  static constexpr int OFFSET = 12;
#endif
  // A 16-bit sum takes half a group. That of a short group stays within 8 * 24 * 127, so it is corrected afterwards,
  // by the instruction that scales it. A longer one starts from the correction: however it wraps around on the way,
  // it then ends within 16 * 12 * 127 of zero.
  static constexpr bool HAS_SHORT_SUMS = Int4Weights::RUN > 0;

  static INLINE void read(const uint8_t* steps, int step, I32& a, I32& b) {
    const U32 both = load<U32>(steps + step * sizeof(U32));
    a = doubled_e2m1<OFFSET>(masked<0x0f0f0f0f>(both));
    b = doubled_e2m1<OFFSET>(masked<0x0f0f0f0f>(both >> 4));
  }
  static INLINE void read_input(const uint8_t* group, const uint8_t* steps, unsigned k, F32& a, F32& b) {
    const auto weights = [&](int half) {
      const F32 doubled = to_float((I32)((U32)doubled_e2m1<0>(Nibbles::codes_of(steps, k, half)) << 24) >> 24);
      return doubled * Scales::SUM_GAIN * Fp4Codes<Scales>::read_scales(group + half * LANES);
    };
    a = weights(0), b = weights(1);
  }
  static INLINE I32 start(const Segment& segment, int) { return splat(segment.starts[0]); }
  static INLINE I32 dot(I32 weights, I32Factor word, I32 sum) { return dot_bytes(weights, word, sum); }
  static INLINE F32 scaled_total(I32 sum, const Segment& segment) {
    const F32 total = sum_to_float(HAS_SHORT_SUMS ? add_int16_pairs(sum) : sum);
    return HAS_SHORT_GROUPS ? madd(total, splat(segment.scale), splat(segment.sum)) : total * segment.scale;
  }
  static INLINE float scale_of(const float* x, int count) { return integer_scale(x, count, 127); }
  static INLINE Segment encode(const float* x, int count, float scale, Word* words) {
    const auto four = round_to_integers<I8>(x, count, scale, words);
    const int first = -OFFSET * (four[0] + four[1]), last = -OFFSET * (four[2] + four[3]);
    const int32_t start = HAS_SHORT_SUMS ? int32_t(uint16_t(first) | uint32_t(last) << 16) : first + last;
    scale *= Scales::SUM_GAIN;
    return {scale, (first + last) * scale, {start, 0}};
  }
};

template <class Scales>
struct Fp4WeightsOnFloats : Fp4Codes<Scales>, Unscaled<FloatActivations> {
  static INLINE void read(const uint8_t* steps, int step, F32& a, F32& b) {
    const U32 both = load<U32>(steps + step / 4 * sizeof(U32));
    a = one_of_four(doubled_e2m1<0>(masked<0x0f0f0f0f>(both)), step % 4);
    b = one_of_four(doubled_e2m1<0>(masked<0x0f0f0f0f>(both >> 4)), step % 4);
  }
  static INLINE F32 scaled_total(F32 sum, const Segment&) { return sum * Scales::SUM_GAIN; }

 private:
  static INLINE F32 one_of_four(I32 bytes, int which) { return to_float((I32)((U32)bytes << (24 - 8 * which)) >> 24); }
};
