#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "workspace.h"

namespace tokenmill {
namespace {

// This outlasts the Python between two steps, and still lets an idle engine sleep.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 1024;
constexpr size_t kMaxPrefetchBytes = 256 * 1024;  // half of a small L2 cache
constexpr int kLinesPerSpin = 4;

}  // namespace

void ThreadPool::Prefetch::aim(uintptr_t share, size_t bytes) {
  if (share != start) *this = {share, share, share + std::min(bytes, kMaxPrefetchBytes)};
}

bool ThreadPool::Prefetch::advance() {
  if (next >= end) return false;
  for (int line = 0; line < kLinesPerSpin; ++line, next += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
  }
  return true;
}

// Spins briefly, then offers the core to whoever else wants it. Returns whether `ready` came true.
template <class Ready>
bool ThreadPool::spin(int self, const Ready& ready) {
  while (prefetches_[self].advance()) {
    if (ready()) return true;
  }
  for (int i = 0; i < kSpinsPerYield; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

bool ThreadPool::Range::empty() const {
  const uint64_t seen = bounds.load();
  return uint32_t(seen) == seen >> 32;
}

int ThreadPool::Range::take(bool from_back) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) != seen >> 32) {
    const uint64_t rest = from_back ? seen - (uint64_t{1} << 32) : seen + 1;
    if (bounds.compare_exchange_weak(seen, rest)) return int(from_back ? rest >> 32 : seen);
  }
  return -1;
}

ThreadPool::ThreadPool(int threads) : size_(threads), ranges_(threads), prefetches_(threads) {
  try {
    for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { serve(self); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++wake_;
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::expect(std::span<const uint8_t> memory) {
  expected_.store(reinterpret_cast<uintptr_t>(memory.data()), std::memory_order_relaxed);
  expected_bytes_.store(memory.size(), std::memory_order_relaxed);
}

void ThreadPool::run(int count, Invoke invoke, const void* task) {
  if (count <= 1 || size_ == 1) {
    for (int i = 0; i < count; ++i) invoke(task, i);
    return;
  }
  invoke_ = invoke;
  task_ = task;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto first = [&](uint64_t thread) { return (thread * count + size_ - 1) / size_; };
  for (int t = 0; t < size_; ++t) {
    ranges_[t].bounds.store(first(t + 1) << 32 | first(t), std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_ > 0) {
    ++wake_;
    wake_.notify_all();
  }
  work(0);
  while (!spin(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (failure_) {
    has_failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::work(int self) {
  int done = 0;
  for (int offset = 0; offset < size_; ++offset) {
    Range& range = ranges_[(self + offset) % size_];
    // The job is read only after a task is taken, which keeps that job from ending.
    for (int i; (i = range.take(offset > 0)) >= 0; ++done) {
      try {
        invoke_(task_, i);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
  }
  const size_t share = expected_bytes_.load(std::memory_order_relaxed) / size_;
  prefetches_[self].aim(expected_.load(std::memory_order_relaxed) + self * share, share);
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int self) {
  const auto wanted = [&] { return !ranges_[self].empty() || stopping_; };
  while (!stopping_) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(self, wanted)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      const uint32_t seen = wake_;
      ++sleepers_;
      if (!wanted()) wake_.wait(seen);
      --sleepers_;
      break;
    }
    work(self);
  }
}

}  // namespace tokenmill
