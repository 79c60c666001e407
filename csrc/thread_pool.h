// Runs numbered tasks on persistent threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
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

 private:
  using Invoke = void (*)(const void*, int);

  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // first task in the low half, end in the high half

    bool empty() const;
    int take(bool from_back);  // -1 when empty
  };

  void run(int count, Invoke invoke, const void* task);
  void work(int self);
  void serve(int self);
  void stop();

  const int size_;
  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  Invoke invoke_ = nullptr;
  const void* task_ = nullptr;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;  // written only by the thread that set has_failed_
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> wake_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace tokenmill
