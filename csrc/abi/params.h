// Spells the structs as names and values. What they mean is decided in compat/vllm/params.py.
#pragma once

#include "vllm.h"
#include "worker.h"

namespace tokenmill::abi {

void append_params(Message& message, const vllm_model_params& params);
void append_params(Message& message, const vllm_sampling_params& params);

}  // namespace tokenmill::abi
