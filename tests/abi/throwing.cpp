// A C++ host whose callbacks throw.
#include <vllm.h>

#include <iostream>
#include <stdexcept>

int main(int, char** arguments) {
  vllm_model_params model = vllm_model_params_default();
  model.model_path = arguments[1];
  vllm_engine* engine;
  vllm_engine_load(&model, &engine);
  const auto tell = [](int status) { std::cout << status << ' ' << vllm_last_error() << '\n'; };
  const auto bad = [](const char*, bool, void*) -> bool { throw std::runtime_error("oats"); };
  const auto good = [](const char*, bool, void*) { return true; };

  vllm_sampling_params params = vllm_sampling_params_default();
  tell(vllm_complete_stream(engine, "Hi", &params, bad, nullptr));
  vllm_request* request;
  vllm_request_submit(
      engine, "Hi", &params, [](const char*, bool, void*) -> bool { throw 7; }, nullptr, &request);
  tell(vllm_request_wait(request));
  vllm_request_free(request);
  params.logits_processor = [](const int32_t*, int32_t, float*, int32_t, void*) {
    throw std::runtime_error("rye");
  };
  tell(vllm_complete_stream(engine, "Hi", &params, good, nullptr));
  params.logits_processor = nullptr;
  tell(vllm_complete_stream(engine, "Hi", &params, good, nullptr));
  vllm_engine_free(engine);
}
