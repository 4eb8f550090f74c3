// The machine's limits, for `specserve doctor`: arithmetic that touches no memory, and reads that do no arithmetic.
#include <atomic>
#include <string_view>

#include "runtime.h"

namespace {

// More independent sums than an instruction's latency times its ports, and few enough to stay in registers.
constexpr int PEAK_SUMS = REGISTERS * 3 / 4;
constexpr int PEAK_TURNS = 1 << 14;  // of one task
constexpr int READ_TASK_BYTES = 2 << 20, READ_AHEAD_BYTES = 4096;

// Costs no instruction, but the compiler can then neither hoist a product out of its loop nor drop a result.
template <class Vector>
INLINE void hide(Vector& value) {
#if defined(EMULATED_INTRINSICS) || !(defined(__x86_64__) || defined(__aarch64__))
  asm volatile("" : "+m"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
}

// Returns the operations that it did: two for each of the `products` in one call of `dot`.
template <class Sum, class Operand, class Factor, class Dot>
int64_t repeat_dot(Runtime* runtime, int tasks, int products, Operand operand, Factor multiplier, Dot dot) {
  runtime->pool.for_each(tasks, [&](int, int) {
    Operand a = operand;
    Factor b = multiplier;
    Sum sums[PEAK_SUMS] = {};
    hide(b);
    for (int turn = 0; turn < PEAK_TURNS; turn++) {
      UNROLL for (int i = 0; i < PEAK_SUMS; i++) {
        hide(a);
        sums[i] = dot(a, b, sums[i]);
        hide(sums[i]);
      }
    }
  });
  return int64_t{2} * products * PEAK_SUMS * PEAK_TURNS * tasks;
}

}  // namespace

int64_t specserve_peak_arithmetic(Runtime* runtime, const char* operands, int32_t tasks) {
  const FloatMode mode;
  const std::string_view type = operands;
  const I32 integers = splat(0x01020304);
  if (type == "float32")
    return repeat_dot<F32>(runtime, tasks, LANES, splat(0.37f), factor(0.37f), [](F32 a, F32Factor b, F32 sum) { return accumulate(a, b, sum); });
#if defined(ISA_BF16)
  if (type == "bfloat16")
    return repeat_dot<F32>(runtime, tasks, 2 * LANES, splat(0x3ebd3f12), splat(0x3ebd3f12), [](I32 a, I32 b, F32 sum) { return dot_bfloat16(a, b, sum); });
#endif
// The portable dot products also unpack their operands, which a tile does once for many. That may not lower the
// peak, so there it is that of the bare multiplications and additions.
#if defined(ISA_AVX512) || defined(ISA_AVX2) || !defined(__x86_64__)
  if (type == "int16")
    return repeat_dot<I32>(runtime, tasks, 2 * LANES, integers, factor(0x01020304), [](I32 a, I32Factor b, I32 sum) { return dot_int16(a, b, sum); });
#else
  if (type == "int16")
    return repeat_dot<I32>(runtime, tasks, 2 * LANES, (__m128i)integers, (__m128i)integers, [](auto a, auto b, I32 sum) { return sum + (I32)_mm_madd_epi16(a, b); });
#endif
#if defined(ISA_AVX512) || defined(ISA_AVX2) || defined(ISA_DOTPROD)
  if (type == "int8")
    return repeat_dot<I32>(runtime, tasks, 4 * LANES, integers, factor(0x01020304), [](I32 a, I32Factor b, I32 sum) { return dot_bytes(a, b, sum); });
#else
  if (type == "int8")
    return repeat_dot<U16Pairs>(runtime, tasks, 2 * LANES, (U16Pairs)integers, (U16Pairs)integers, [](auto a, auto b, auto sum) { return sum + a * b; });
#endif
  return 0;
}

// As a matmul reads its weights: one stream for each thread, fetched ahead. Returns the sum of the 32-bit words.
uint32_t specserve_peak_read(Runtime* runtime, const uint8_t* memory, int64_t bytes) {
  std::atomic<uint32_t> total{0};
  runtime->pool.for_ranges(int(bytes / READ_TASK_BYTES), [&](int begin, int end, int) {
    constexpr int VECTORS = CACHE_LINE / sizeof(U32);
    U32 sums[VECTORS] = {};
    for (int64_t line = int64_t{begin} * READ_TASK_BYTES; line < int64_t{end} * READ_TASK_BYTES; line += CACHE_LINE) {
      __builtin_prefetch(memory + line + READ_AHEAD_BYTES);
      UNROLL for (int i = 0; i < VECTORS; i++) sums[i] += load<U32>(memory + line + i * sizeof(U32));
    }
    for (const U32& sum : sums) total += sum_lanes(sum);
  });
  return total;
}
