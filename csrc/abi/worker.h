// Holds the engine's process, and the socket to it. compat/vllm/wire.py is the other end.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace tokenmill::abi {

using Message = std::vector<std::string>;  // its kind, and then its parts

struct Frame {
  uint64_t call;
  Message message;
};

class Socket {
 public:
  Socket() = default;
  Socket(const Socket&) = delete;
  ~Socket() { reset(-1); }

  int get() const { return descriptor_; }
  void reset(int descriptor);

 private:
  int descriptor_ = -1;
};

class Worker {
 public:
  Worker();
  ~Worker();

  // Any thread may call this. Only receive() reports a worker that has gone.
  void send(uint64_t call, const Message& message);
  std::optional<Frame> receive();
  // Ends the worker, and a receive() in progress.
  void hang_up();

 private:
  bool read(void* data, size_t size);

  Socket socket_;
  pid_t process_;
  std::mutex sending_;
};

}  // namespace tokenmill::abi
