// Runs many calls at once over one worker. A thread sorts its messages into their inboxes.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "vllm.h"
#include "worker.h"

namespace tokenmill::abi {

struct Processor {
  vllm_logits_processor function = nullptr;
  void* user_data = nullptr;
};

// Starts a thread that takes none of the host's signals.
std::thread start_thread(std::function<void()> work);

// Tells whether this thread is in a logits processor. The engine is then waiting for it, so it must
// not wait for the engine.
bool is_in_processor();

class Switchboard {
 public:
  Switchboard();
  ~Switchboard();

  // A forked child has the socket, but not the thread that reads it.
  bool is_inherited() const { return getpid() != host_; }

 private:
  friend class Call;

  struct Line {
    Processor processor;
    std::deque<Message> inbox;
    std::condition_variable changed;
    bool is_processing = false, is_cancelled = false, has_ended = false;
  };

  void sort_messages();
  void process_logits(Frame& frame);

  const pid_t host_ = getpid();
  Worker worker_;
  std::mutex mutex_;  // guards all that follows, and every Line
  std::map<uint64_t, Line> lines_;
  uint64_t last_call_ = 0;
  bool is_gone_ = false;
  std::thread reader_;
};

class Call {
 public:
  Call(std::shared_ptr<Switchboard> board, const Message& request, Processor processor = {});
  Call(const Call&) = delete;
  ~Call();

  // Returns the worker's next message, or none once the call is cancelled. An error is thrown.
  std::optional<Message> next();
  // Any thread may call this.
  void cancel();
  // Cancels what is left. When it returns, the processor is not running and never will be.
  void finish() noexcept;

 private:
  const std::shared_ptr<Switchboard> board_;
  uint64_t id_;
  Switchboard::Line* line_;
};

}  // namespace tokenmill::abi
