// Holds the threads and the scratch memory that a kernel may use.
#pragma once

#include <cstddef>

#include "thread_pool.h"

namespace tokenmill {

constexpr int kCacheLine = 64;

class Workspace {
 public:
  explicit Workspace(int threads) : pool(threads) {}

  // Returns memory that is aligned to a cache line, and valid until the next call.
  void* scratch(size_t bytes);

  ThreadPool pool;

 private:
  std::vector<uint8_t> scratch_;
};

}  // namespace tokenmill
