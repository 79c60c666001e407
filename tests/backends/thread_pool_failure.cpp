// Exits with 0 if every exception in a task reaches the caller, and the pool goes on working.
#include <atomic>
#include <stdexcept>

#include "thread_pool.h"

int main() {
  constexpr int kThreads = 4;
  tokenmill::ThreadPool pool(kThreads);
  for (int throwing = 1; throwing < 1 << kThreads; ++throwing) {  // each set of threads
    std::atomic<int> started{0}, finished{0};
    try {
      pool.run(kThreads, [&](int task) {
        ++started;
        while (started < kThreads) std::this_thread::yield();  // so each thread has one task
        if (throwing >> task & 1) throw std::length_error("a task failed");
      });
      return 1;
    } catch (const std::length_error&) {
    }
    pool.run(100, [&](int) { ++finished; });
    if (finished != 100) return 2;
  }
  return 0;
}
