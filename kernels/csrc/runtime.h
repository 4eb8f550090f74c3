#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "api.h"
#include "simd.h"
#include "thread_pool.h"

// Aligned working memory that is kept between ops. Its contents last only until the next `take`.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    if (count * sizeof(T) > size_) grow(count * sizeof(T));
    return static_cast<T*>(memory_.get());
  }

 private:
  void grow(size_t size);

  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
  size_t size_ = 0;
};

struct Runtime {
  explicit Runtime(int threads) : pool(threads), own(threads) {}

  ThreadPool pool;
  Scratch shared;
  std::vector<Scratch> own;  // by thread
};
