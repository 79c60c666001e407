/* tokenmill's C interface, which is the text part of vllm.cpp's ABI v16.
 *
 * Any thread may call any function, and calls on one engine are batched together. Arguments are
 * borrowed only until the call returns. A call that fails zeroes its outputs, and leaves its reason
 * in vllm_last_error(). All text is UTF-8. */
#ifndef VLLM_H_
#define VLLM_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VLLM_ABI_VERSION 16

#ifndef VLLM_API
#define VLLM_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum vllm_status {
  VLLM_OK = 0,
  VLLM_ERR_INVALID_ARGUMENT = 1, /* NULL, a bad model parameter, or a bad chat request */
  VLLM_ERR_MODEL_LOAD = 2,
  VLLM_ERR_RUNTIME = 3, /* also a completion's bad prompt or sampling value */
  VLLM_ERR_UNKNOWN = 4
} vllm_status;

typedef struct vllm_engine vllm_engine;
typedef struct vllm_request vllm_request;

/* Start from vllm_model_params_default(). NULL, "" and 0 leave a value to the engine. */
typedef struct vllm_model_params {
  const char* model_path;            /* required: a folder, a GGUF file or a Hub id */
  const char* tokenizer_config_path; /* its chat template replaces the model's */
  int32_t block_size;                /* the tokens in each of num_blocks; 32 */
  int32_t num_blocks;                /* fixes the KV cache's size */
  int32_t max_model_len;
  int32_t max_num_seqs;           /* 32 */
  const char* tool_parser;        /* a name, "auto" or "none" */
  const char* reasoning_parser;   /* the same */
  const char* speculative_config; /* JSON */
  int32_t enable_prefix_caching;  /* 0 or 1 on, 2 off */
  int32_t max_num_batched_tokens;
  const char* scheduling_policy;  /* "fcfs", "priority" or "lpm" */
  const char* kv_transfer_config; /* refused */
  int32_t enable_jump_forward;    /* 0, 1 or 2; forced tokens never take a step */
  int32_t device;                 /* 0 auto, 1 cpu, 2 cuda */
  double gpu_memory_utilization;  /* 0.92 */
  int64_t kv_cache_memory_bytes;  /* fixes the KV cache's size, unless num_blocks does */
} vllm_model_params;

/* Edits the logits in place before each draw, ahead of the penalties. `token_ids` are those
 * generated so far. It runs on a library thread while the whole engine waits, and may call only
 * vllm_request_cancel(). */
typedef void (*vllm_logits_processor)(const int32_t* token_ids, int32_t n_token_ids, float* logits,
                                      int32_t vocab_size, void* user_data);

/* Start from vllm_sampling_params_default(). Set at most one of the structured_ constraints. */
typedef struct vllm_sampling_params {
  float temperature; /* 1; 0 or less is greedy */
  float top_p;       /* 1 */
  int32_t top_k;     /* 0 or -1 keeps all */
  float min_p;
  int32_t max_tokens; /* 16; 0 or less goes on to the end of the context */
  uint64_t seed;
  int32_t has_seed;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty; /* 1 */
  int32_t min_tokens;
  int32_t ignore_eos;
  const char* const* stop;
  int32_t n_stop;
  const char* structured_json; /* a schema */
  const char* structured_regex;
  const char* const* structured_choice;
  int32_t n_structured_choice;
  const char* structured_grammar; /* GBNF or Lark */
  int32_t structured_json_object;
  vllm_logits_processor logits_processor;
  void* logits_processor_user_data;
} vllm_sampling_params;

typedef struct vllm_completion {
  char* text;                /* yours: see vllm_completion_free() */
  const char* finish_reason; /* static: "stop" or "length" */
  int32_t prompt_tokens;
  int32_t completion_tokens;
} vllm_completion;

/* Gets each piece of a stream, which lasts until it returns. The last call has `finished` set, and
 * may have text too. Returning false ends the stream with VLLM_OK, and with no further call. */
typedef bool (*vllm_token_callback)(const char* delta_text, bool finished, void* user_data);

VLLM_API vllm_model_params vllm_model_params_default(void);
VLLM_API vllm_sampling_params vllm_sampling_params_default(void);

/* The engine runs in a child process, which ends when it is freed or when this process ends. */
VLLM_API vllm_status vllm_engine_load(const vllm_model_params* params, vllm_engine** out);
/* Free its requests first. Like every free function here, it takes NULL too. */
VLLM_API void vllm_engine_free(vllm_engine* engine);

/* These continue a prompt as it stands. They block, and call back on the calling thread. */
VLLM_API vllm_status vllm_complete(vllm_engine* engine, const char* prompt,
                                   const vllm_sampling_params* params, vllm_completion* out);
VLLM_API vllm_status vllm_complete_stream(vllm_engine* engine, const char* prompt,
                                          const vllm_sampling_params* params,
                                          vllm_token_callback callback, void* user_data);
/* Writes the first `max_out_tokens` of the generated ids, and how many it wrote. `out` may be NULL,
 * and so may `out_tokens` if it has no room. */
VLLM_API vllm_status vllm_complete_tokens(vllm_engine* engine, const int32_t* prompt_tokens,
                                          int32_t n_prompt_tokens,
                                          const vllm_sampling_params* params, int32_t* out_tokens,
                                          int32_t max_out_tokens, int32_t* n_out_tokens,
                                          vllm_completion* out);

/* These take the JSON of an OpenAI chat request, and pass over its `model` and `stream`. Free the
 * response with vllm_string_free(). A stream gives one chunk's JSON a call, then a finished "". */
VLLM_API vllm_status vllm_chat(vllm_engine* engine, const char* request_json,
                               char** out_response_json);
VLLM_API vllm_status vllm_chat_stream(vllm_engine* engine, const char* request_json,
                                      vllm_token_callback callback, void* user_data);

/* Returns once the request is checked and queued. The callback runs on a library thread, where it
 * may cancel its request but not wait for it. */
VLLM_API vllm_status vllm_request_submit(vllm_engine* engine, const char* prompt,
                                         const vllm_sampling_params* params,
                                         vllm_token_callback callback, void* user_data,
                                         vllm_request** out);
/* May be repeated. The request ends with VLLM_OK, and with no finished call. */
VLLM_API vllm_status vllm_request_cancel(vllm_request* request);
/* Returns the request's own status, after its last callback. */
VLLM_API vllm_status vllm_request_wait(vllm_request* request);
VLLM_API bool vllm_request_done(const vllm_request* request);
/* "" until the request has failed. It lasts until the request is freed. */
VLLM_API const char* vllm_request_error(const vllm_request* request);
/* Cancels the request, and waits for its callback to return. */
VLLM_API void vllm_request_free(vllm_request* request);

VLLM_API void vllm_string_free(char* text);
/* Frees the text, and zeroes the struct. */
VLLM_API void vllm_completion_free(vllm_completion* completion);

/* Why this thread's last call that returns a status failed, or "" if it did not. */
VLLM_API const char* vllm_last_error(void);
/* tokenmill's version. */
VLLM_API const char* vllm_version(void);
VLLM_API int32_t vllm_abi_version(void);

#ifdef __cplusplus
}
#endif

#endif
