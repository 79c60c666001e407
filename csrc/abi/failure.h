// Errors travel as exceptions up to the boundary, and leave it as a status and a line.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "vllm.h"

namespace tokenmill::abi {

struct Failure : std::runtime_error {
  Failure(vllm_status status, const std::string& reason) : runtime_error(reason), status(status) {}
  vllm_status status;
};

inline void require(bool holds, const std::string& problem) {
  if (!holds) throw Failure(VLLM_ERR_INVALID_ARGUMENT, problem);
}

// This has a fixed size, so that recording a failure cannot fail.
struct Outcome {
  vllm_status status = VLLM_OK;
  char reason[4096] = "";

  template <class Function>
  vllm_status record(Function&& function) noexcept {
    try {
      function();
      return set(VLLM_OK, "");
    } catch (const Failure& failure) {
      return set(failure.status, failure.what());
    } catch (const std::exception& error) {
      return set(VLLM_ERR_RUNTIME, error.what());
    } catch (...) {
      return set(VLLM_ERR_UNKNOWN, "a callback threw something that is no std::exception");
    }
  }

 private:
  vllm_status set(vllm_status code, const char* text) noexcept {
    std::snprintf(reason, sizeof reason, "%s", text);
    return status = code;
  }
};

}  // namespace tokenmill::abi
