#include "exit_deadline.h"

#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>

namespace tokenmill {
namespace {

struct Deadline {
  void (*wrapped_handler)(int);
  unsigned seconds;
  unsigned repeat_seconds;
  int status;
};

Deadline deadlines[NSIG];
std::atomic<bool> is_stopping;
std::atomic<int> exit_status;

void on_alarm(int) { _exit(exit_status); }

void on_signal(int number) {
  const Deadline& deadline = deadlines[number];
  const unsigned seconds = is_stopping.exchange(true) ? deadline.repeat_seconds : deadline.seconds;
  exit_status = deadline.status;
  signal(SIGALRM, on_alarm);
  const unsigned seconds_left = alarm(seconds);
  if (seconds_left && seconds_left < seconds) alarm(seconds_left);
  deadline.wrapped_handler(number);
}

}  // namespace

void exit_after_signal(int number, unsigned seconds, unsigned repeat_seconds, int status) {
  struct sigaction action;
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || action.sa_handler == on_signal) {
    throw std::invalid_argument("the signal has no handler of Python's to wrap");
  }
  deadlines[number] = {action.sa_handler, seconds, repeat_seconds, status};
  action.sa_handler = on_signal;
  sigaction(number, &action, nullptr);
}

}  // namespace tokenmill
