/* `embed EMBEDDER GENERATOR TEXT...` prints each text's embedding, and checks the refusals. */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <vllm.h>

#define INVALID(call, words) \
  assert((call) == VLLM_ERR_INVALID_ARGUMENT && strstr(vllm_last_error(), words))

static vllm_engine* load(const char* path) {
  vllm_model_params params = vllm_model_params_default();
  vllm_engine* engine;
  params.model_path = path;
  assert(vllm_engine_load(&params, &engine) == VLLM_OK);
  return engine;
}

int main(int count, char** arguments) {
  const char* const* texts = (const char* const*)arguments + 3;
  vllm_engine *embedder = load(arguments[1]), *generator = load(arguments[2]);
  vllm_embedding_result result;
  assert(vllm_embed(embedder, texts, count - 3, &result) == VLLM_OK);
  for (int i = 1; i <= result.n_embeddings * result.dim; ++i) {
    printf("%a%c", result.values[i - 1], i % result.dim ? ' ' : '\n');
  }
  printf("%d tokens\n", result.prompt_tokens);
  vllm_embedding_result_free(&result);
  vllm_embedding_result_free(&result);
  vllm_embedding_result_free(NULL);

  char long_text[1000] = {0};
  memset(long_text, ':', sizeof long_text - 1);
  assert(vllm_embed(embedder, (const char*[]){"a", long_text}, 2, &result) == VLLM_ERR_RUNTIME);
  assert(strstr(vllm_last_error(), "texts[1] came to 1001 tokens"));
  INVALID(vllm_embed(embedder, (const char*[]){"a", NULL}, 2, &result), "NULL");
  INVALID(vllm_embed(embedder, texts, 0, &result), "n_texts");
  INVALID(vllm_embed(generator, texts, 1, &result), "generates text");
  assert(!result.values && !result.n_embeddings);
  const vllm_sampling_params sampling = vllm_sampling_params_default();
  vllm_completion completion;
  INVALID(vllm_complete(embedder, "a", &sampling, &completion), "makes embeddings");
  vllm_engine_free(embedder);
  vllm_engine_free(generator);
}
