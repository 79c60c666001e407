// Runs numbered tasks on persistent threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <span>
#include <thread>
#include <vector>

namespace tokenmill {

// Each thread starts on a contiguous range of tasks, so that its reads stream through memory, and
// steals from the far end of the others' ranges when it runs out. A job waits for tasks and not for
// threads: one that the system has descheduled between tasks holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Calls task(0) to task(count - 1) and returns when all are done. One caller at a time.
  // If tasks throw, the first exception is thrown here, once no task is running.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, [](const void* erased, int i) { (*static_cast<const Task*>(erased))(i); }, &task);
  }

  // Names the memory that a later job will read, each thread an equal share. From their next job
  // on, threads that wait prefetch the start of their shares. The memory is never dereferenced.
  void expect(std::span<const uint8_t> memory);

 private:
  using Invoke = void (*)(const void*, int);

  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // first task in the low half, end in the high half

    bool empty() const;
    int take(bool from_back);  // -1 when empty
  };

  // Holds what one thread has left to prefetch.
  struct alignas(128) Prefetch {
    uintptr_t start = 0, next = 0, end = 0;

    void aim(uintptr_t share, size_t bytes);
    bool advance();  // false when nothing is left
  };

  template <class Ready>
  bool spin(int self, const Ready& ready);
  void run(int count, Invoke invoke, const void* task);
  void work(int self);
  void serve(int self);
  void stop();

  const int size_;
  std::vector<Range> ranges_;
  std::vector<Prefetch> prefetches_;
  std::vector<std::thread> workers_;
  Invoke invoke_ = nullptr;
  const void* task_ = nullptr;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;  // written only by the thread that set has_failed_
  alignas(128) std::atomic<uintptr_t> expected_{0}, expected_bytes_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> wake_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace tokenmill
