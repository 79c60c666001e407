// Implements the functions of vllm.h. They only check pointers and pass messages to the worker.
#include "vllm.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "calls.h"
#include "failure.h"
#include "params.h"

using namespace tokenmill::abi;

#define REQUIRE(pointer) require(pointer, #pointer " is NULL")

struct vllm_engine {
  std::shared_ptr<Switchboard> board;
};

namespace tokenmill::abi {

struct Listener {
  vllm_token_callback callback;
  void* user_data;

  void hear(Call& call) const {
    while (const std::optional<Message> message = call.next()) {
      if (message->at(0) == "started") continue;
      const bool finished = message->at(0) == "done";
      if (!callback(message->at(1).c_str(), finished, user_data) || finished) return;
    }
  }
};

// A job is shared with its thread, which may outlive the handle if a callback frees that.
struct Job {
  Call call;
  std::mutex mutex{};
  std::condition_variable ended{};
  bool is_done = false;
  Outcome outcome{};

  void run(Listener listener) {
    outcome.record([&] { listener.hear(call); });
    call.finish();
    const std::lock_guard lock(mutex);
    is_done = true;
    ended.notify_all();
  }
};

}  // namespace tokenmill::abi

namespace {

thread_local Outcome last;
thread_local const Job* own_job = nullptr;

Call start_completion(vllm_engine* engine, const char* kind, std::string prompt,
                      const vllm_sampling_params* params) {
  REQUIRE(engine);
  REQUIRE(params);
  Message request{kind, std::move(prompt)};
  append_params(request, *params);
  return {engine->board, request, {params->logits_processor, params->logits_processor_user_data}};
}

Call start_chat(vllm_engine* engine, const char* kind, const char* request_json) {
  REQUIRE(engine);
  REQUIRE(request_json);
  return {engine->board, {kind, request_json}};
}

char* duplicate(const std::string& text) {
  char* const copy = strdup(text.c_str());
  if (!copy) throw std::bad_alloc();
  return copy;
}

// Reads a "done" message, which has the text, the finish reason, the prompt's length and the ids.
vllm_completion to_completion(const Message& done) {
  const char* reason = "unknown";
  for (const char* known : {"stop", "length"}) {
    if (done.at(2) == known) reason = known;
  }
  const int32_t prompt_tokens = std::stoi(done.at(3)), count = done.at(4).size() / sizeof(int32_t);
  return {duplicate(done.at(1)), reason, prompt_tokens, count};
}

template <class Output>
void clear(Output* output) {
  if (output) *output = {};
}

}  // namespace

struct vllm_request {
  std::shared_ptr<Job> job;
  std::thread thread{};

  bool can_wait() const { return own_job != job.get() && !is_in_processor(); }
};

vllm_model_params vllm_model_params_default() {
  vllm_model_params params{};
  params.block_size = 32;
  params.max_num_seqs = 32;
  params.gpu_memory_utilization = 0.92;
  return params;
}

vllm_sampling_params vllm_sampling_params_default() {
  vllm_sampling_params params{};
  params.temperature = params.top_p = params.repetition_penalty = 1;
  params.max_tokens = 16;
  return params;
}

vllm_status vllm_engine_load(const vllm_model_params* params, vllm_engine** out) {
  clear(out);
  last.record([&] {
    REQUIRE(params);
    REQUIRE(out);
    REQUIRE(params->model_path);
    Message request{"load", TOKENMILL_VERSION};
    append_params(request, *params);
    const auto board = std::make_shared<Switchboard>();
    Call(board, request).next();
    *out = new vllm_engine{board};
  });
  return last.status == VLLM_ERR_RUNTIME ? VLLM_ERR_MODEL_LOAD : last.status;
}

void vllm_engine_free(vllm_engine* engine) {
  // In a forked child, hanging up would end the parent's worker.
  if (engine && !engine->board->is_inherited()) delete engine;
}

vllm_status vllm_complete(vllm_engine* engine, const char* prompt,
                          const vllm_sampling_params* params, vllm_completion* out) {
  clear(out);
  return last.record([&] {
    REQUIRE(prompt);
    REQUIRE(out);
    *out = to_completion(start_completion(engine, "complete", prompt, params).next().value());
  });
}

vllm_status vllm_complete_stream(vllm_engine* engine, const char* prompt,
                                 const vllm_sampling_params* params, vllm_token_callback callback,
                                 void* user_data) {
  return last.record([&] {
    REQUIRE(prompt);
    REQUIRE(callback);
    Call call = start_completion(engine, "stream", prompt, params);
    Listener{callback, user_data}.hear(call);
  });
}

vllm_status vllm_complete_tokens(vllm_engine* engine, const int32_t* prompt_tokens,
                                 int32_t n_prompt_tokens, const vllm_sampling_params* params,
                                 int32_t* out_tokens, int32_t max_out_tokens, int32_t* n_out_tokens,
                                 vllm_completion* out) {
  clear(n_out_tokens);
  clear(out);
  return last.record([&] {
    REQUIRE(prompt_tokens);
    REQUIRE(n_out_tokens);
    require(n_prompt_tokens > 0, "n_prompt_tokens must be above 0");
    require(max_out_tokens >= 0, "max_out_tokens is negative");
    if (max_out_tokens) REQUIRE(out_tokens);
    const std::string prompt(reinterpret_cast<const char*>(prompt_tokens),
                             n_prompt_tokens * sizeof(int32_t));
    const Message done = start_completion(engine, "tokens", prompt, params).next().value();
    if (out) *out = to_completion(done);
    const size_t count = std::min<size_t>(done.at(4).size() / sizeof(int32_t), max_out_tokens);
    if (count) std::memcpy(out_tokens, done[4].data(), count * sizeof(int32_t));
    *n_out_tokens = count;
  });
}

vllm_status vllm_chat(vllm_engine* engine, const char* request_json, char** out_response_json) {
  clear(out_response_json);
  return last.record([&] {
    REQUIRE(out_response_json);
    *out_response_json = duplicate(start_chat(engine, "chat", request_json).next().value().at(1));
  });
}

vllm_status vllm_chat_stream(vllm_engine* engine, const char* request_json,
                             vllm_token_callback callback, void* user_data) {
  return last.record([&] {
    REQUIRE(callback);
    Call call = start_chat(engine, "chat_stream", request_json);
    Listener{callback, user_data}.hear(call);
  });
}

vllm_status vllm_embed(vllm_engine* engine, const char* const* texts, int32_t n_texts,
                       vllm_embedding_result* out) {
  clear(out);
  return last.record([&] {
    REQUIRE(engine);
    REQUIRE(texts);
    REQUIRE(out);
    require(n_texts > 0, "n_texts must be above 0");
    Message request{"embed"};
    for (int32_t index = 0; index < n_texts; ++index) {
      require(texts[index], "texts has a NULL where n_texts promises a string");
      request.emplace_back(texts[index]);
    }
    // The answer has the count of tokens, and then each embedding.
    const Message done = Call(engine->board, request).next().value();
    const int32_t prompt_tokens = std::stoi(done.at(1)), dim = done.at(2).size() / sizeof(float);
    const size_t bytes = dim * sizeof(float);
    if (done.size() != 2 + size_t(n_texts))
      throw Failure(VLLM_ERR_RUNTIME, "an embedding is missing");
    char* const values = static_cast<char*>(std::calloc(n_texts, bytes));
    if (!values) throw std::bad_alloc();
    for (int32_t index = 0; index < n_texts; ++index)
      done[2 + index].copy(values + index * bytes, bytes);
    *out = {reinterpret_cast<float*>(values), n_texts, dim, prompt_tokens};
  });
}

vllm_status vllm_request_submit(vllm_engine* engine, const char* prompt,
                                const vllm_sampling_params* params, vllm_token_callback callback,
                                void* user_data, vllm_request** out) {
  clear(out);
  return last.record([&] {
    REQUIRE(prompt);
    REQUIRE(callback);
    REQUIRE(out);
    const std::shared_ptr<Job> job(new Job{start_completion(engine, "stream", prompt, params)});
    job->call.next();  // "started"
    auto request = std::make_unique<vllm_request>(vllm_request{job});
    // The first callback waits for the handle, which it may want to cancel.
    const std::lock_guard lock(job->mutex);
    request->thread = start_thread([job, listener = Listener{callback, user_data}] {
      own_job = job.get();
      std::unique_lock{job->mutex}.unlock();
      job->run(listener);
    });
    *out = request.release();
  });
}

vllm_status vllm_request_cancel(vllm_request* request) {
  return last.record([&] {
    REQUIRE(request);
    request->job->call.cancel();
  });
}

vllm_status vllm_request_wait(vllm_request* request) {
  return last.record([&] {
    REQUIRE(request);
    require(request->can_wait(), "a request cannot end while its callback waits for it");
    Job& job = *request->job;
    std::unique_lock lock(job.mutex);
    job.ended.wait(lock, [&] { return job.is_done; });
    if (job.outcome.status != VLLM_OK) throw Failure(job.outcome.status, job.outcome.reason);
  });
}

bool vllm_request_done(const vllm_request* request) {
  if (!request) return false;
  const std::lock_guard lock(request->job->mutex);
  return request->job->is_done;
}

const char* vllm_request_error(const vllm_request* request) {
  return vllm_request_done(request) ? request->job->outcome.reason : "";
}

void vllm_request_free(vllm_request* request) {
  if (!request) return;
  Outcome().record([&] { request->job->call.cancel(); });
  request->can_wait() ? request->thread.join() : request->thread.detach();
  delete request;
}

void vllm_string_free(char* text) { std::free(text); }

void vllm_completion_free(vllm_completion* completion) {
  if (completion) std::free(completion->text);
  clear(completion);
}

void vllm_embedding_result_free(vllm_embedding_result* result) {
  if (result) std::free(result->values);
  clear(result);
}

const char* vllm_last_error() { return last.reason; }
const char* vllm_version() { return TOKENMILL_VERSION; }
int32_t vllm_abi_version() { return VLLM_ABI_VERSION; }
