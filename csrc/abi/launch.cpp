#include "launch.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "failure.h"

namespace tokenmill::abi {
namespace {

namespace fs = std::filesystem;

fs::path locate_library() {
  Dl_info info{};
  std::error_code ignored;
  dladdr(reinterpret_cast<void*>(&locate_library), &info);
  return fs::canonical(info.dli_fname, ignored);
}

// This is found at load time, since the name may be relative to a folder that the host then leaves.
const fs::path library = locate_library();

// An installer writes bin/tokenmill somewhere above the package, and its first line names the right
// Python.
fs::path find_command() {
  if (const char* command = std::getenv("TOKENMILL_COMMAND"); command && *command) return command;
  for (fs::path folder = library; folder.has_relative_path();) {
    folder = folder.parent_path();
    if (access((folder / "bin/tokenmill").c_str(), X_OK) == 0) return folder / "bin/tokenmill";
  }
  throw Failure(VLLM_ERR_MODEL_LOAD, "there is no bin/tokenmill above " + library.string() +
                                         "; set TOKENMILL_COMMAND to the tokenmill command");
}

// Returns the environment without the variables of a host that is, or embeds, another Python.
std::vector<std::string> worker_environment(const fs::path& command) {
  std::vector<std::string> variables;
  for (char** entry = environ; entry && *entry; ++entry) {
    if (!std::string_view(*entry).starts_with("PYTHON")) variables.emplace_back(*entry);
  }
  // `pip install --target` puts bin/ beside the packages, where no Python looks by itself.
  const fs::path packages = library.parent_path().parent_path().parent_path();
  if (command == packages / "bin/tokenmill") variables.push_back("PYTHONPATH=" + packages.string());
  return variables;
}

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> all;
  for (std::string& text : strings) all.push_back(text.data());
  all.push_back(nullptr);
  return all;
}

}  // namespace

pid_t launch_worker(int socket) {
  const fs::path command = find_command();
  std::vector<std::string> words{command, "c-worker"}, variables = worker_environment(command);
  const std::vector<char*> arguments = pointers(words), environment = pointers(variables);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, kWorkerDescriptor);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (stream == STDERR_FILENO && fcntl(stream, F_GETFD) == 0) continue;
    posix_spawn_file_actions_addopen(&files, stream, "/dev/null", O_RDWR, 0);
  }

  // The worker gets a separate session, since Ctrl-C is for the host to act on.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none, all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  pid_t process;
  const int error = posix_spawn(&process, command.c_str(), &files, &attributes, arguments.data(),
                                environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error) {
    throw Failure(VLLM_ERR_MODEL_LOAD, command.string() + " cannot be started (" +
                                           std::generic_category().message(error) +
                                           "); install tokenmill again, or set TOKENMILL_COMMAND");
  }
  return process;
}

}  // namespace tokenmill::abi
