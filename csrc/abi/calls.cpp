#include "calls.h"

#include <signal.h>

#include <cstring>

#include "failure.h"

namespace tokenmill::abi {
namespace {

thread_local bool is_reader = false;

template <class Number>
std::vector<Number> numbers(const std::string& bytes) {
  std::vector<Number> all(bytes.size() / sizeof(Number));
  if (!all.empty()) std::memcpy(all.data(), bytes.data(), all.size() * sizeof(Number));
  return all;
}

}  // namespace

std::thread start_thread(std::function<void()> work) {
  struct Blocking {
    sigset_t all, before;
    Blocking() {
      sigfillset(&all);
      // A fault in a callback must still reach the host's handler.
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~Blocking() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } inherited;
  return std::thread(std::move(work));
}

bool is_in_processor() { return is_reader; }

Switchboard::Switchboard() {
  reader_ = start_thread([this] {
    is_reader = true;
    Outcome().record([this] { sort_messages(); });
    worker_.hang_up();
    const std::lock_guard lock(mutex_);
    is_gone_ = true;
    for (auto& [_, line] : lines_) line.changed.notify_all();
  });
}

Switchboard::~Switchboard() {
  worker_.hang_up();
  reader_.join();
}

void Switchboard::sort_messages() {
  while (std::optional<Frame> frame = worker_.receive()) {
    if (frame->message[0] == "logits") {
      process_logits(*frame);
      continue;
    }
    const std::lock_guard lock(mutex_);
    if (const auto found = lines_.find(frame->call); found != lines_.end()) {
      Line& line = found->second;
      line.has_ended |= frame->message[0] == "done" || frame->message[0] == "error";
      line.inbox.push_back(std::move(frame->message));
      line.changed.notify_all();
    }
  }
}

// The engine is answered even for a call that has gone, so that it never waits in vain.
void Switchboard::process_logits(Frame& frame) {
  const auto tokens = numbers<int32_t>(frame.message.at(1));
  auto logits = numbers<float>(frame.message.at(2));
  Outcome outcome;
  std::unique_lock lock(mutex_);
  const auto found = lines_.find(frame.call);
  if (found != lines_.end() && !found->second.is_cancelled) {
    Line& line = found->second;
    line.is_processing = true;
    lock.unlock();
    outcome.record([&] {
      line.processor.function(tokens.data(), tokens.size(), logits.data(), logits.size(),
                              line.processor.user_data);
    });
    lock.lock();
    line.is_processing = false;
    line.changed.notify_all();
  }
  lock.unlock();
  const std::string edited(reinterpret_cast<char*>(logits.data()), logits.size() * sizeof(float));
  worker_.send(frame.call, {"logits", outcome.status == VLLM_OK ? edited : "", outcome.reason});
}

Call::Call(std::shared_ptr<Switchboard> board, const Message& request, Processor processor)
    : board_(std::move(board)) {
  if (board_->is_inherited()) {
    throw Failure(VLLM_ERR_RUNTIME, "an engine does not survive a fork; load one in the child");
  }
  require(!is_in_processor(), "a logits processor cannot start a request; start it elsewhere");
  std::unique_lock lock(board_->mutex_);
  id_ = ++board_->last_call_;
  line_ = &board_->lines_[id_];
  line_->processor = processor;
  lock.unlock();
  try {
    board_->worker_.send(id_, request);
  } catch (...) {
    lock.lock();
    board_->lines_.erase(id_);
    throw;
  }
}

Call::~Call() {
  finish();
  const std::lock_guard lock(board_->mutex_);
  board_->lines_.erase(id_);
}

std::optional<Message> Call::next() {
  std::unique_lock lock(board_->mutex_);
  line_->changed.wait(
      lock, [&] { return line_->is_cancelled || !line_->inbox.empty() || board_->is_gone_; });
  if (line_->is_cancelled) return {};
  if (line_->inbox.empty()) {
    throw Failure(VLLM_ERR_RUNTIME,
                  "the engine's process has ended; check stderr and the free memory, and load the "
                  "model again");
  }
  Message message = std::move(line_->inbox.front());
  line_->inbox.pop_front();
  if (message[0] == "error") throw Failure(vllm_status(std::stoi(message.at(1))), message.at(2));
  return message;
}

void Call::cancel() {
  {
    const std::lock_guard lock(board_->mutex_);
    const bool is_running = !line_->is_cancelled && !line_->has_ended;
    line_->is_cancelled = true;
    line_->changed.notify_all();
    if (!is_running) return;
  }
  board_->worker_.send(id_, {"cancel"});
}

void Call::finish() noexcept {
  Outcome().record([this] { cancel(); });
  std::unique_lock lock(board_->mutex_);
  line_->changed.wait(lock, [&] { return !line_->is_processing; });
}

}  // namespace tokenmill::abi
