#include "thread_pool.h"

#if defined(__x86_64__)
constexpr unsigned EXCEPTIONS_MASKED = 0x1f80, FLUSH_RESULTS = 0x8000, FLUSH_INPUTS = 0x40;
// Builtins, because the header of the intrinsics clashes with the tests' emulation of AVX-512.
FloatMode::FloatMode() : saved_(__builtin_ia32_stmxcsr()) {
  __builtin_ia32_ldmxcsr(EXCEPTIONS_MASKED | FLUSH_RESULTS | FLUSH_INPUTS);
}
FloatMode::~FloatMode() { __builtin_ia32_ldmxcsr(saved_); }
#elif defined(__aarch64__)
constexpr uint64_t FLUSH_TO_ZERO = 1 << 24;
FloatMode::FloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(FLUSH_TO_ZERO));
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FloatMode::FloatMode() = default;
FloatMode::~FloatMode() = default;
#endif

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const void* body, Trampoline trampoline) {
  tasks_ = tasks;
  body_ = body;
  trampoline_ = trampoline;
  unfinished_.store(tasks, std::memory_order_relaxed);
  unclaimed_ = tasks;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  claim_tasks(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(spins);
}

// Claims shrink as the job runs out: long ranges keep memory streaming, short ones make threads end together.
void ThreadPool::claim_tasks(int thread) {
  for (int left = unclaimed_; left > 0;) {
    const int taken = (left + 2 * threads_ - 1) / (2 * threads_);
    if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
    trampoline_(body_, tasks_ - left, tasks_ - left + taken, thread);
    unfinished_.fetch_sub(taken, std::memory_order_release);
    left = unclaimed_;
  }
}

void ThreadPool::work(int thread) {
  const FloatMode mode;
  const auto wanted = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    claim_tasks(thread);
    const auto deadline = std::chrono::steady_clock::now() + SPIN_BEFORE_SLEEP;
    for (int spins = 0; !wanted(); relax(spins)) {
      if (spins % 64 != 0 || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      sleepers_++;
      // Any wake-up goes back to spinning: if this job is already over, the next is microseconds away.
      if (!wanted()) wake_.wait(lock);
      sleepers_--;
      break;
    }
  }
}
