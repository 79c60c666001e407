// Finds the `tokenmill` command that was installed with this library, and starts it as a worker.
#pragma once

#include <sys/types.h>

namespace tokenmill::abi {

constexpr int kWorkerDescriptor = 3;  // where the worker finds `socket`

pid_t launch_worker(int socket);

}  // namespace tokenmill::abi
