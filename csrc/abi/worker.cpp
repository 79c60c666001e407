#include "worker.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "failure.h"
#include "launch.h"

namespace tokenmill::abi {
namespace {

constexpr uint32_t kMaxMessageBytes = 256 << 20;
constexpr auto kPatience = std::chrono::seconds(2);

template <class Number>
void append(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void open_pair(Socket& ours, Socket& theirs) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
    // A host that has closed its standard streams would otherwise print into the socket.
    ours.reset(fcntl(ends[0], F_DUPFD_CLOEXEC, kWorkerDescriptor + 1));
    theirs.reset(fcntl(ends[1], F_DUPFD_CLOEXEC, kWorkerDescriptor + 1));
    close(ends[0]);
    close(ends[1]);
  }
  if (ours.get() < 0 || theirs.get() < 0) {
    throw std::system_error(errno, std::generic_category(), "the engine's socket cannot be made");
  }
}

}  // namespace

void Socket::reset(int descriptor) {
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = descriptor;
}

Worker::Worker() {
  Socket theirs;
  open_pair(socket_, theirs);
  process_ = launch_worker(theirs.get());
}

Worker::~Worker() {
  hang_up();
  // The host may reap children itself. So the id is signalled only while it is known to be ours.
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (waitpid(process_, nullptr, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) kill(process_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void Worker::hang_up() { shutdown(socket_.get(), SHUT_RDWR); }

void Worker::send(uint64_t call, const Message& message) {
  std::string bytes;
  append(bytes, call);
  append(bytes, uint32_t(message.size()));
  for (const std::string& part : message) {
    if (bytes.size() + part.size() > kMaxMessageBytes) {
      throw Failure(VLLM_ERR_INVALID_ARGUMENT, "the arguments are over 256 MiB; shorten them");
    }
    append(bytes, uint32_t(part.size()));
    bytes += part;
  }
  const std::lock_guard lock(sending_);
  for (size_t sent = 0; sent < bytes.size();) {
    const ssize_t count = ::send(socket_.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return hang_up();
    if (count > 0) sent += count;
  }
}

std::optional<Frame> Worker::receive() {
  Frame frame;
  uint32_t parts, size;
  if (!read(&frame.call, sizeof frame.call) || !read(&parts, sizeof parts) || !parts) return {};
  while (parts--) {
    if (!read(&size, sizeof size)) return {};
    if (!read(frame.message.emplace_back(size, '\0').data(), size)) return {};
  }
  return frame;
}

bool Worker::read(void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(socket_.get(), static_cast<char*>(data) + done, size - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

}  // namespace tokenmill::abi
