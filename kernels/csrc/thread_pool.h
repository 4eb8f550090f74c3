#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

// Long enough to bridge the Python between two drafter steps, short enough to free the core when idle.
constexpr std::chrono::microseconds SPIN_BEFORE_SLEEP{500};

// Spins, and now and then offers the core to whoever else wants it, perhaps the thread being waited for.
inline void relax(int& spins) {
  if (++spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Puts this thread's floating-point unit in the one mode that all kernels run in (round to nearest,
// subnormals flushed) until the scope ends. Otherwise a result could depend on which thread made it.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  uint64_t saved_ = 0;
};

// A job is over when its tasks are done, not when every thread has arrived. So a worker that the system
// has put aside for the API process holds nobody up, unless it is in the middle of a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return threads_; }

  // Calls body(begin, end, thread) on ranges that together cover [0, tasks). The caller is thread 0.
  template <class Body>
  void for_ranges(int tasks, const Body& body) {
    if (tasks <= 0) return;
    if (tasks == 1 || threads_ == 1) return body(0, tasks, 0);
    run(tasks, &body, [](const void* erased, int begin, int end, int thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    });
  }

  // Calls body(task, thread) for each task.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    for_ranges(tasks, [&](int begin, int end, int thread) {
      for (int task = begin; task < end; task++) body(task, thread);
    });
  }

 private:
  using Trampoline = void (*)(const void*, int, int, int);

  void run(int tasks, const void* body, Trampoline trampoline);
  void claim_tasks(int thread);
  void work(int thread);
  void stop();

  const int threads_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};

  // The job. A thread reads it only after claiming a task, and the job cannot end before that task does.
  alignas(64) std::atomic<int> unclaimed_{0};
  int tasks_ = 0;
  const void* body_ = nullptr;
  Trampoline trampoline_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};
