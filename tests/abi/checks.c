/* The C ABI as a host uses it. `checks MODEL` runs every case, on a model with 512 tokens of
 * context and SmolLM2's tokenizer. */
#define _GNU_SOURCE

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vllm.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define FAILS(call, status, words) CHECK((call) == status && strstr(vllm_last_error(), words))
#define INVALID(call, words) FAILS(call, VLLM_ERR_INVALID_ARGUMENT, words)

enum { THREADS = 8, VOCABULARY = 49152 };

static const char *model, *const prompt = "Once upon a time";
static vllm_engine* engine;

static void check(bool holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, condition, vllm_last_error());
  _exit(1);
}

static vllm_model_params loading(void) {
  vllm_model_params params = vllm_model_params_default();
  params.model_path = model;
  return params;
}

static vllm_sampling_params greedy(int32_t tokens) {
  vllm_sampling_params params = vllm_sampling_params_default();
  params.temperature = 0;
  params.max_tokens = tokens;
  params.ignore_eos = 1;
  return params;
}

static char* text_of(vllm_sampling_params params) {
  vllm_completion result;
  CHECK(vllm_complete(engine, prompt, &params, &result) == VLLM_OK);
  return result.text;
}

static bool gives(vllm_sampling_params params, const char* expected) {
  char* text = text_of(params);
  const bool is_equal = !strcmp(text, expected);
  vllm_string_free(text);
  return is_equal;
}

typedef struct {
  char text[1 << 16];
  atomic_int calls, finished;
  int stop_after;
  pthread_t thread;
  vllm_request* request;
} Heard;

static bool hear(const char* delta, bool finished, void* data) {
  Heard* heard = data;
  CHECK(!heard->finished && strlen(heard->text) + strlen(delta) < sizeof heard->text);
  strcat(heard->text, delta);
  heard->thread = pthread_self();
  heard->finished = finished;
  return ++heard->calls != heard->stop_after;
}

static void dawdle(const int32_t* ids, int32_t count, float* logits, int32_t size, void* steps) {
  ++*(atomic_int*)steps;
  usleep(10000);
}

/* It would take seconds, and counts its steps. */
static vllm_sampling_params slow(atomic_int* steps) {
  vllm_sampling_params params = greedy(500);
  params.logits_processor = dawdle;
  params.logits_processor_user_data = steps;
  return params;
}

static void defaults_and_versions(void) {
  const vllm_model_params m = vllm_model_params_default();
  const vllm_sampling_params s = vllm_sampling_params_default();
  CHECK(m.block_size == 32 && m.max_num_seqs == 32 && m.gpu_memory_utilization == 0.92);
  CHECK(!m.model_path && !m.num_blocks && !m.device && !m.kv_cache_memory_bytes);
  CHECK(s.temperature == 1 && s.top_p == 1 && s.repetition_penalty == 1 && s.max_tokens == 16);
  CHECK(!s.top_k && !s.has_seed && !s.stop && !s.logits_processor);
  CHECK(vllm_abi_version() == VLLM_ABI_VERSION && strchr(vllm_version(), '.'));
}

static void null_arguments(void) {
  vllm_model_params unnamed = vllm_model_params_default(), named = loading();
  vllm_sampling_params s = greedy(1);
  vllm_engine* other = engine;
  vllm_request* request;
  vllm_completion result = {(char*)prompt, prompt, 1, 1};
  int32_t ids[] = {1}, count = 7;
  char* json = (char*)prompt;
  INVALID(vllm_engine_load(NULL, &other), "params is NULL");
  INVALID(vllm_engine_load(&unnamed, &other), "model_path is NULL");
  INVALID(vllm_engine_load(&named, NULL), "out is NULL");
  INVALID(vllm_complete(NULL, prompt, &s, &result), "engine is NULL");
  INVALID(vllm_complete(engine, NULL, &s, &result), "prompt is NULL");
  INVALID(vllm_complete(engine, prompt, NULL, &result), "params is NULL");
  INVALID(vllm_complete(engine, prompt, &s, NULL), "out is NULL");
  INVALID(vllm_complete_stream(engine, prompt, &s, NULL, NULL), "callback is NULL");
  INVALID(vllm_complete_stream(engine, NULL, &s, hear, NULL), "prompt is NULL");
  INVALID(vllm_complete_tokens(engine, NULL, 1, &s, ids, 1, &count, NULL), "prompt_tokens");
  INVALID(vllm_complete_tokens(engine, ids, 0, &s, ids, 1, &count, NULL), "n_prompt_tokens");
  INVALID(vllm_complete_tokens(engine, ids, 1, &s, NULL, 1, &count, NULL), "out_tokens");
  INVALID(vllm_complete_tokens(engine, ids, 1, &s, ids, -1, &count, NULL), "max_out_tokens");
  INVALID(vllm_complete_tokens(engine, ids, 1, &s, ids, 1, NULL, NULL), "n_out_tokens");
  INVALID(vllm_chat(engine, NULL, &json), "request_json is NULL");
  INVALID(vllm_chat(engine, "{}", NULL), "out_response_json is NULL");
  INVALID(vllm_chat_stream(engine, "{}", NULL, NULL), "callback is NULL");
  INVALID(vllm_request_submit(engine, prompt, &s, NULL, NULL, &request), "callback is NULL");
  INVALID(vllm_request_submit(engine, prompt, &s, hear, NULL, NULL), "out is NULL");
  INVALID(vllm_request_cancel(NULL), "request is NULL");
  INVALID(vllm_request_wait(NULL), "request is NULL");
  s.n_stop = 1;
  INVALID(vllm_complete(engine, prompt, &s, &result), "stop has a NULL");
  CHECK(!other && !result.text && !result.finish_reason && !result.prompt_tokens);
  CHECK(!count && !json && !request && !vllm_request_done(NULL) && !*vllm_request_error(NULL));
  vllm_engine_free(NULL);
  vllm_request_free(NULL);
  vllm_string_free(NULL);
  vllm_completion_free(NULL);
}

#define REFUSED(field, value, status, words)                 \
  do {                                                       \
    vllm_model_params params = loading();                    \
    vllm_engine* other = engine;                             \
    params.field = value;                                    \
    FAILS(vllm_engine_load(&params, &other), status, words); \
    CHECK(!other);                                           \
  } while (0)

static void load_failures(void) {
  REFUSED(model_path, "/no/such/model", VLLM_ERR_MODEL_LOAD, "/no/such/model");
  REFUSED(max_model_len, 513, VLLM_ERR_MODEL_LOAD, "max_model_len");
  REFUSED(kv_cache_memory_bytes, 1, VLLM_ERR_MODEL_LOAD, "kv_cache_memory_bytes");
  REFUSED(device, 3, VLLM_ERR_INVALID_ARGUMENT, "device");
  REFUSED(scheduling_policy, "luck", VLLM_ERR_INVALID_ARGUMENT, "scheduling_policy");
  REFUSED(speculative_config, "{", VLLM_ERR_INVALID_ARGUMENT, "speculative_config");
  REFUSED(kv_transfer_config, "{}", VLLM_ERR_INVALID_ARGUMENT, "kv_transfer_config");
}

static void completions(void) {
  vllm_sampling_params params = greedy(12);
  vllm_completion result;
  Heard heard = {0};
  CHECK(vllm_complete(engine, prompt, &params, &result) == VLLM_OK && !*vllm_last_error());
  CHECK(result.prompt_tokens == 4 && result.completion_tokens == 12);
  CHECK(!strcmp(result.finish_reason, "length"));
  CHECK(vllm_complete_stream(engine, prompt, &params, hear, &heard) == VLLM_OK);
  CHECK(!strcmp(heard.text, result.text) && heard.finished && heard.calls == 12);
  CHECK(pthread_equal(heard.thread, pthread_self()));
  const char* stops[] = {"never said", result.text};
  params.stop = stops;
  params.n_stop = 2;
  CHECK(gives(params, ""));
  vllm_completion_free(&result);
  CHECK(!result.text && !result.finish_reason && !result.completion_tokens);

  params = greedy(0);
  CHECK(vllm_complete(engine, "cut in two: \xf0\x9f", &params, &result) == VLLM_OK);
  CHECK(result.prompt_tokens + result.completion_tokens == 512);
  vllm_completion_free(&result);
  FAILS(vllm_complete(engine, "", &params, &result), VLLM_ERR_RUNTIME, "prompt must not be empty");
  params.top_p = 2;
  FAILS(vllm_complete(engine, prompt, &params, &result), VLLM_ERR_RUNTIME, "top_p");
}

static void tokens(void) {
  const vllm_sampling_params params = greedy(8);
  int32_t ids[] = {504, 2365}, all[9], some[3], count;
  vllm_completion result;
  CHECK(vllm_complete_tokens(engine, ids, 2, &params, all, 9, &count, NULL) == VLLM_OK);
  CHECK(count == 8);
  CHECK(vllm_complete_tokens(engine, ids, 2, &params, some, 3, &count, &result) == VLLM_OK);
  CHECK(count == 3 && result.completion_tokens == 8 && !memcmp(all, some, sizeof some));
  vllm_completion_free(&result);
  CHECK(vllm_complete_tokens(engine, ids, 2, &params, NULL, 0, &count, NULL) == VLLM_OK && !count);
  ids[1] = VOCABULARY;
  FAILS(vllm_complete_tokens(engine, ids, 2, &params, all, 9, &count, NULL), VLLM_ERR_RUNTIME,
        "prompt_tokens");
}

static void structured_output(void) {
  const char* choices[] = {"rye"};
  vllm_sampling_params params[] = {greedy(20), greedy(20), greedy(20), greedy(20), greedy(1)};
  vllm_completion result;
  params[0].structured_json = "{\"const\": 7}";
  params[1].structured_regex = "oats";
  params[2].structured_grammar = "root ::= \"bran\"";
  params[3].structured_choice = choices;
  params[3].n_structured_choice = params[4].structured_json_object = 1;
  CHECK(gives(params[0], "7") && gives(params[1], "oats"));
  CHECK(gives(params[2], "bran") && gives(params[3], "rye"));
  char* text = text_of(params[4]);
  CHECK(text[0] == '{');
  vllm_string_free(text);
  params[0].structured_regex = "a";
  FAILS(vllm_complete(engine, prompt, params, &result), VLLM_ERR_RUNTIME, "structured_*");
  params[1].structured_regex = "(";
  FAILS(vllm_complete(engine, prompt, params + 1, &result), VLLM_ERR_RUNTIME, "structured_regex");
}

static void count_up(const int32_t* ids, int32_t count, float* logits, int32_t size, void* boost) {
  vllm_completion result;
  const vllm_sampling_params params = greedy(1);
  INVALID(vllm_complete(engine, prompt, &params, &result), "logits processor");
  CHECK(size == VOCABULARY);
  for (int32_t index = 0; index < count; ++index) CHECK(ids[index] == 1000 + index);
  logits[1000 + count] += *(float*)boost;
}

static void logits_processor(void) {
  vllm_sampling_params params = vllm_sampling_params_default();
  int32_t ids[16] = {504}, count;
  float boost = INFINITY;
  params.logits_processor = count_up;
  params.logits_processor_user_data = &boost;
  CHECK(vllm_complete_tokens(engine, ids, 1, &params, ids, 16, &count, NULL) == VLLM_OK);
  CHECK(count == 16 && ids[0] == 1000 && ids[15] == 1015);
  boost = NAN;
  FAILS(vllm_complete_tokens(engine, ids, 1, &params, ids, 16, &count, NULL), VLLM_ERR_RUNTIME,
        "left a NaN");
}

static void chat(void) {
  const char* request =
      "{\"model\": \"any\", \"stream\": true, \"max_tokens\": 9, \"messages\": [{\"role\": "
      "\"user\", \"content\": \"Hi\"}], \"structured_outputs\": {\"choice\": [\"rye\"]}}";
  char* json;
  Heard heard = {0}, cut = {.stop_after = 1};
  CHECK(vllm_chat(engine, request, &json) == VLLM_OK);
  CHECK(strstr(json, "\"chat.completion\"") && strstr(json, "\"content\":\"rye\""));
  vllm_string_free(json);
  CHECK(vllm_chat_stream(engine, request, hear, &heard) == VLLM_OK && heard.finished);
  CHECK(heard.text[0] == '{' && strstr(heard.text, "\"finish_reason\":\"stop\""));
  CHECK(vllm_chat_stream(engine, request, hear, &cut) == VLLM_OK && cut.calls == 1);
  CHECK(strstr(cut.text, "\"role\":\"assistant\""));
  INVALID(vllm_chat(engine, "{", &json), "not valid JSON");
  INVALID(vllm_chat_stream(engine, "{}", hear, NULL), "messages is required");
}

static void a_callback_that_stops(void) {
  atomic_int steps = 0;
  const vllm_sampling_params params = slow(&steps);
  Heard heard = {.stop_after = 3};
  CHECK(vllm_complete_stream(engine, prompt, &params, hear, &heard) == VLLM_OK);
  const int steps_at_return = steps;
  vllm_string_free(text_of(greedy(8)));
  CHECK(heard.calls == 3 && !heard.finished && steps == steps_at_return && steps < 500);
}

static bool cancel_self(const char* delta, bool finished, void* data) {
  Heard* heard = data;
  INVALID(vllm_request_wait(heard->request), "its callback waits");
  CHECK(vllm_request_cancel(heard->request) == VLLM_OK);
  return hear(delta, finished, data);
}

static void requests(void) {
  vllm_sampling_params params = greedy(12);
  Heard heard = {0};
  vllm_request* request;
  CHECK(vllm_request_submit(engine, prompt, &params, hear, &heard, &request) == VLLM_OK);
  CHECK(vllm_request_wait(request) == VLLM_OK && vllm_request_wait(request) == VLLM_OK);
  CHECK(vllm_request_done(request) && !*vllm_request_error(request) && heard.finished);
  CHECK(gives(params, heard.text) && !pthread_equal(heard.thread, pthread_self()));
  CHECK(vllm_request_cancel(request) == VLLM_OK);
  vllm_request_free(request);
  params.min_p = 2;
  FAILS(vllm_request_submit(engine, prompt, &params, hear, NULL, &request), VLLM_ERR_RUNTIME,
        "min_p");
}

static void cancelling(void) {
  atomic_int steps = 0;
  const vllm_sampling_params params = slow(&steps);
  Heard cancelled = {0}, own = {0}, freed = {0};
  vllm_request *first, *last;
  CHECK(vllm_request_submit(engine, prompt, &params, hear, &cancelled, &first) == VLLM_OK);
  CHECK(vllm_request_submit(engine, prompt, &params, cancel_self, &own, &own.request) == VLLM_OK);
  CHECK(vllm_request_submit(engine, prompt, &params, hear, &freed, &last) == VLLM_OK);
  while (!cancelled.calls || !freed.calls) usleep(1000);
  CHECK(!vllm_request_done(first) && !*vllm_request_error(first));
  CHECK(vllm_request_cancel(first) == VLLM_OK && vllm_request_cancel(first) == VLLM_OK);
  CHECK(vllm_request_wait(first) == VLLM_OK && vllm_request_wait(own.request) == VLLM_OK);
  vllm_request_free(last);
  const int steps_at_end = steps;
  vllm_string_free(text_of(greedy(8)));
  CHECK(steps == steps_at_end && own.calls == 1);
  CHECK(!cancelled.finished && !own.finished && !freed.finished);
  vllm_request_free(first);
  vllm_request_free(own.request);
}

static atomic_int num_started;

/* Until all eight are in the batch, each step is slow enough that none can end. */
static void note_step(const int32_t* ids, int32_t count, float* logits, int32_t size, void* data) {
  if (!count) ++num_started;
  if (num_started < THREADS) usleep(100000);
  if (count == 59) CHECK(num_started == THREADS);
}

static vllm_sampling_params seeded(uint64_t seed) {
  vllm_sampling_params params = greedy(60);
  params.temperature = 1;
  params.seed = UINT64_MAX - seed;
  params.has_seed = 1;
  return params;
}

static void* complete_seeded(void* seed) {
  vllm_sampling_params params = seeded((uintptr_t)seed);
  params.logits_processor = note_step;
  CHECK(!*vllm_last_error());
  return text_of(params);
}

static void eight_threads_in_one_batch(void) {
  pthread_t threads[THREADS];
  void* texts[THREADS];
  INVALID(vllm_request_wait(NULL), "NULL");
  for (uintptr_t i = 0; i < THREADS; ++i) {
    CHECK(!pthread_create(threads + i, NULL, complete_seeded, (void*)i));
  }
  for (int i = 0; i < THREADS; ++i) CHECK(!pthread_join(threads[i], texts + i));
  CHECK(*vllm_last_error() && strcmp(texts[0], texts[1]));
  for (int i = 0; i < THREADS; ++i) {
    CHECK(gives(seeded(i), texts[i]));
    vllm_string_free(texts[i]);
  }
}

static void a_forked_child(void) {
  const vllm_sampling_params params = greedy(2);
  vllm_completion result;
  int status;
  const pid_t child = fork();
  if (!child) {
    FAILS(vllm_complete(engine, prompt, &params, &result), VLLM_ERR_RUNTIME, "fork");
    vllm_engine_free(engine);
    execlp("true", "true", (char*)NULL);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  vllm_string_free(text_of(params));
}

static pid_t find_worker(void) {
  char path[64];
  pid_t worker = 0;
  snprintf(path, sizeof path, "/proc/self/task/%d/children", getpid());
  FILE* children = fopen(path, "r");
  CHECK(children && fscanf(children, "%d", &worker) == 1 && worker > 0);
  fclose(children);
  return worker;
}

static void a_dead_worker(void) {
  atomic_int steps = 0;
  const vllm_sampling_params params = slow(&steps);
  Heard heard = {0};
  vllm_request* request;
  vllm_completion result;
  CHECK(vllm_request_submit(engine, prompt, &params, hear, &heard, &request) == VLLM_OK);
  while (!heard.calls) usleep(1000);
  kill(find_worker(), SIGKILL);
  FAILS(vllm_request_wait(request), VLLM_ERR_RUNTIME, "process has ended");
  CHECK(strstr(vllm_request_error(request), "process has ended") && !heard.finished);
  FAILS(vllm_complete(engine, prompt, &params, &result), VLLM_ERR_RUNTIME, "process has ended");
  vllm_request_free(request);
}

static void other_model_params(void) {
  vllm_model_params params = loading();
  const vllm_sampling_params sampling = greedy(0);
  vllm_completion result;
  char* json;
  params.tool_parser = "unheard-of";
  params.num_blocks = 2;
  params.kv_cache_memory_bytes = 1;
  params.speculative_config = "{\"method\": \"ngram\", \"num_speculative_tokens\": 3}";
  CHECK(vllm_engine_load(&params, &engine) == VLLM_OK);
  CHECK(vllm_complete(engine, prompt, &sampling, &result) == VLLM_OK);
  CHECK(result.prompt_tokens + result.completion_tokens == 64);
  vllm_completion_free(&result);
  INVALID(vllm_chat(engine, "{}", &json), "tool_parser");
  logits_processor();
  kill(find_worker(), SIGSTOP); /* even then it can be freed */
  vllm_engine_free(engine);
}

int main(int count, char** arguments) {
  model = arguments[1];
  const vllm_model_params params = loading();
  defaults_and_versions();
  CHECK(vllm_engine_load(&params, &engine) == VLLM_OK);
  null_arguments();
  load_failures();
  completions();
  tokens();
  structured_output();
  logits_processor();
  chat();
  a_callback_that_stops();
  requests();
  cancelling();
  eight_threads_in_one_batch();
  a_forked_child();
  a_dead_worker();
  vllm_engine_free(engine);
  other_model_params();
  CHECK(waitpid(-1, NULL, WNOHANG) == -1);
  puts("passed");
}
