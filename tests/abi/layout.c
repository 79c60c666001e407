/* Programs that are already compiled depend on these numbers. */
#include <vllm.h>

#define AT(type, field, offset) _Static_assert(offsetof(vllm_##type, field) == offset, #field)

_Static_assert(VLLM_ABI_VERSION == 16, "version");
_Static_assert(VLLM_OK == 0 && VLLM_ERR_INVALID_ARGUMENT == 1 && VLLM_ERR_MODEL_LOAD == 2 &&
                   VLLM_ERR_RUNTIME == 3 && VLLM_ERR_UNKNOWN == 4 && sizeof(vllm_status) == 4,
               "statuses");

_Static_assert(sizeof(vllm_model_params) == 104, "size");
AT(model_params, model_path, 0);
AT(model_params, tokenizer_config_path, 8);
AT(model_params, block_size, 16);
AT(model_params, num_blocks, 20);
AT(model_params, max_model_len, 24);
AT(model_params, max_num_seqs, 28);
AT(model_params, tool_parser, 32);
AT(model_params, reasoning_parser, 40);
AT(model_params, speculative_config, 48);
AT(model_params, enable_prefix_caching, 56);
AT(model_params, max_num_batched_tokens, 60);
AT(model_params, scheduling_policy, 64);
AT(model_params, kv_transfer_config, 72);
AT(model_params, enable_jump_forward, 80);
AT(model_params, device, 84);
AT(model_params, gpu_memory_utilization, 88);
AT(model_params, kv_cache_memory_bytes, 96);

_Static_assert(sizeof(vllm_sampling_params) == 136, "size");
AT(sampling_params, temperature, 0);
AT(sampling_params, top_p, 4);
AT(sampling_params, top_k, 8);
AT(sampling_params, min_p, 12);
AT(sampling_params, max_tokens, 16);
AT(sampling_params, seed, 24);
AT(sampling_params, has_seed, 32);
AT(sampling_params, presence_penalty, 36);
AT(sampling_params, frequency_penalty, 40);
AT(sampling_params, repetition_penalty, 44);
AT(sampling_params, min_tokens, 48);
AT(sampling_params, ignore_eos, 52);
AT(sampling_params, stop, 56);
AT(sampling_params, n_stop, 64);
AT(sampling_params, structured_json, 72);
AT(sampling_params, structured_regex, 80);
AT(sampling_params, structured_choice, 88);
AT(sampling_params, n_structured_choice, 96);
AT(sampling_params, structured_grammar, 104);
AT(sampling_params, structured_json_object, 112);
AT(sampling_params, logits_processor, 120);
AT(sampling_params, logits_processor_user_data, 128);

_Static_assert(sizeof(vllm_completion) == 24, "size");
AT(completion, text, 0);
AT(completion, finish_reason, 8);
AT(completion, prompt_tokens, 16);
AT(completion, completion_tokens, 20);
