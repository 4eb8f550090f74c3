// Start-up, working memory, and the replay of recorded ops.
#include "runtime.h"

#include <sys/mman.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <exception>
#include <new>
#include <string_view>

// On huge pages: a matmul sweeps its activations again and again, and they span more small pages than the TLB holds.
void Scratch::grow(size_t size) {
  constexpr size_t HUGE_PAGE = 2 << 20;
  size_ = (size / HUGE_PAGE + 1) * HUGE_PAGE;
  memory_.reset(std::aligned_alloc(HUGE_PAGE, size_));
  if (!memory_) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(memory_.get(), size_, MADV_HUGEPAGE);
#endif
}

// Ask the portable library: the others may use their own instructions even here.
int32_t specserve_supports(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") return avx512;
  if (isa == "avx512_vnni") return vnni;
  if (isa == "avx512_bf16") return vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "neon_dotprod") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  // Every processor that this system runs on has it, as on macOS.
  if (isa == "neon_dotprod") return true;
#endif
  return isa == "portable";
}

int32_t specserve_size_of(const char* wanted) {
  const std::string_view name = wanted;
#define SIZE(type) if (name == #type) return sizeof(type);
  SIZE(Request) SIZE(Step) SIZE(Entry) SIZE(Offer) SIZE(Tree) SIZE(Node) SIZE(BatchHeader) SIZE(Span) SIZE(Output)
  SIZE(Choice) SIZE(Score) SIZE(Result) SIZE(Sampled) SIZE(PersistentBatch) SIZE(Batch) SIZE(Index) SIZE(Activations)
  SIZE(Weight) SIZE(Norm) SIZE(AttentionMetadata) SIZE(KvCache) SIZE(Routes) SIZE(PackOp) SIZE(EmbedOp) SIZE(SelectOp)
  SIZE(PlaceOp) SIZE(CopySlotsOp) SIZE(LinearOp) SIZE(RouteOp) SIZE(ExpertLinearOp) SIZE(MixOp) SIZE(RopeOp)
  SIZE(AttentionOp) SIZE(WeighKeysOp) SIZE(BatchOp) SIZE(LookupOp) SIZE(DrafterPassOp) SIZE(GuessesOp)
  SIZE(NextOutputsOp) SIZE(LogitsOp) SIZE(RankGroup) SIZE(CollectiveOp) SIZE(Call) SIZE(ScatterPairsOp)
  SIZE(StateCache) SIZE(GatedDeltaOp) SIZE(MoveAcceptedOp) SIZE(ActivateOp) SIZE(AssignLoraOp) SIZE(AddLoraOp)
#undef SIZE
  return 0;
}

Runtime* specserve_start(int32_t threads) {
  try {
    return new Runtime(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

void specserve_stop(Runtime* runtime) { delete runtime; }

void specserve_run(Runtime* runtime, const Call* calls, int32_t count) {
  const FloatMode mode;
  for (int i = 0; i < count; i++) calls[i].op(runtime, calls[i].arguments);
}
