#pragma once

#include <vector>

#include "api.h"
#include "simd.h"
#include "thread_pool.h"

// Aligned working memory that is kept between ops. Its contents last only until the next `take`.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    const size_t lines = count * sizeof(T) / CACHE_LINE + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines + lines / 4);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(CACHE_LINE) Line {
    uint8_t bytes[CACHE_LINE];
  };
  std::vector<Line> lines_;
};

struct Runtime {
  explicit Runtime(int threads) : pool(threads), own(threads) {}

  ThreadPool pool;
  Scratch shared;
  std::vector<Scratch> own;  // by thread
};
