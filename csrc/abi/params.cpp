#include "params.h"

#include <charconv>

#include "failure.h"

namespace tokenmill::abi {
namespace {

void put(Message& message, const char* name, const char* text) {
  if (text) message.insert(message.end(), {name, text});
}

// Writes the shortest digits that round-trip, in any locale, so that 0.7f arrives as 0.7.
template <class Number>
void put(Message& message, const char* name, Number number) {
  char digits[64];
  message.emplace_back(name);
  message.emplace_back(digits, std::to_chars(digits, std::end(digits), number).ptr);
}

void put_each(Message& message, const std::string& name, const char* const* texts, int32_t count) {
  require(count >= 0, "n_" + name + " is negative");
  for (int32_t index = 0; index < count; ++index) {
    require(texts && texts[index], name + " has a NULL where n_" + name + " promises a string");
    put(message, name.c_str(), texts[index]);
  }
}

}  // namespace

#define PUT(field) put(message, #field, params.field)

void append_params(Message& message, const vllm_model_params& params) {
  PUT(model_path);
  PUT(tokenizer_config_path);
  PUT(block_size);
  PUT(num_blocks);
  PUT(max_model_len);
  PUT(max_num_seqs);
  PUT(tool_parser);
  PUT(reasoning_parser);
  PUT(speculative_config);
  PUT(enable_prefix_caching);
  PUT(max_num_batched_tokens);
  PUT(scheduling_policy);
  PUT(kv_transfer_config);
  PUT(enable_jump_forward);
  PUT(device);
  PUT(gpu_memory_utilization);
  PUT(kv_cache_memory_bytes);
}

void append_params(Message& message, const vllm_sampling_params& params) {
  PUT(temperature);
  PUT(top_p);
  PUT(top_k);
  PUT(min_p);
  PUT(max_tokens);
  if (params.has_seed) PUT(seed);
  PUT(presence_penalty);
  PUT(frequency_penalty);
  PUT(repetition_penalty);
  PUT(min_tokens);
  PUT(ignore_eos);
  put_each(message, "stop", params.stop, params.n_stop);
  PUT(structured_json);
  PUT(structured_regex);
  put_each(message, "structured_choice", params.structured_choice, params.n_structured_choice);
  PUT(structured_grammar);
  PUT(structured_json_object);
  put(message, "logits_processor", int(params.logits_processor != nullptr));
}

}  // namespace tokenmill::abi
