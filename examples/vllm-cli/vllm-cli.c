/* vllm.cpp's command line, on vllm.h alone.
 *
 *   cc vllm-cli.c $(tokenmill c-config --cflags --libs) -o vllm-cli
 */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vllm.h>

static const char usage[] =
    "usage: vllm-cli --model <dir> --prompt \"<text>\" [flags]\n"
    "\n"
    "  --tokenizer-config FILE         take the chat template and special tokens from it\n"
    "  --speculative-config JSON       with the method ngram, draft_model or mtp\n"
    "  --device auto|cpu|cuda          (default: auto)\n"
    "  --max-tokens N                  0 goes on to the end of the context (default: 16)\n"
    "  --temperature X                 0 is greedy (default: 0)\n"
    "  --top-p X                       (default: 1)\n"
    "  --top-k N                       0 keeps all tokens (default: 0)\n"
    "  --seed N                        makes sampling repeatable\n"
    "  --stream                        print the text as it comes\n"
    "  --repeat N                      load once, and run N times (default: 1)\n"
    "  --gpu-memory-utilization SHARE  (default: 0.92)\n"
    "  --kv-cache-memory BYTES         0 leaves it to the engine\n"
    "  --max-num-seqs N                0 leaves it to the engine\n"
    "  -h, --help\n";

typedef struct {
  vllm_model_params model;
  vllm_sampling_params sampling;
  const char* prompt;
  bool streams;
  int32_t runs;
} Arguments;

static void report_list(const char* format, va_list values) {
  fputs("vllm-cli: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
}

static void report(const char* format, ...) {
  va_list values;
  va_start(values, format);
  report_list(format, values);
  va_end(values);
}

static void refuse(const char* format, ...) {
  va_list values;
  va_start(values, format);
  report_list(format, values);
  va_end(values);
  fputs(usage, stderr);
  exit(2);
}

/* `*word` is a flag, and is left at its value. */
static const char* take_text(char*** word) {
  if (!(*word)[1]) refuse("missing value for '%s'", **word);
  return *++*word;
}

static void check_number(char** word, const char* end, bool is_in_range) {
  if (errno || end == *word || *end || !is_in_range) {
    refuse("invalid value '%s' for '%s'", *word, word[-1]);
  }
}

static double take_real(char*** word) {
  char* end;
  errno = 0;
  const double value = strtod(take_text(word), &end);
  check_number(*word, end, true);
  return value;
}

static int64_t take_integer(char*** word, int64_t most) {
  char* end;
  errno = 0;
  const long long value = strtoll(take_text(word), &end, 10);
  check_number(*word, end, -most <= value && value <= most);
  return value;
}

static uint64_t take_seed(char*** word) {
  char* end;
  errno = 0;
  const unsigned long long value = strtoull(take_text(word), &end, 10);
  check_number(*word, end, true);
  return value;
}

static int32_t take_device(char*** word) {
  const char *name = take_text(word), *names[] = {"auto", "cpu", "cuda"};
  for (int32_t device = 0; device < 3; ++device) {
    if (!strcmp(name, names[device])) return device;
  }
  refuse("unknown --device '%s' (expected auto, cpu, or cuda)", name);
  return 0;
}

static Arguments parse(char** word) {
  Arguments all = {vllm_model_params_default(), vllm_sampling_params_default(), NULL, false, 1};
  all.sampling.temperature = 0;
  for (; *word; ++word) {
    const char* flag = *word;
    if (!strcmp(flag, "-h") || !strcmp(flag, "--help")) {
      fputs(usage, stdout);
      exit(0);
    } else if (!strcmp(flag, "--model")) {
      all.model.model_path = take_text(&word);
    } else if (!strcmp(flag, "--prompt")) {
      all.prompt = take_text(&word);
    } else if (!strcmp(flag, "--tokenizer-config")) {
      all.model.tokenizer_config_path = take_text(&word);
    } else if (!strcmp(flag, "--speculative-config")) {
      all.model.speculative_config = take_text(&word);
    } else if (!strcmp(flag, "--device")) {
      all.model.device = take_device(&word);
    } else if (!strcmp(flag, "--gpu-memory-utilization")) {
      all.model.gpu_memory_utilization = take_real(&word);
    } else if (!strcmp(flag, "--kv-cache-memory")) {
      all.model.kv_cache_memory_bytes = take_integer(&word, INT64_MAX);
    } else if (!strcmp(flag, "--max-num-seqs")) {
      all.model.max_num_seqs = (int32_t)take_integer(&word, INT32_MAX);
    } else if (!strcmp(flag, "--max-tokens")) {
      all.sampling.max_tokens = (int32_t)take_integer(&word, INT32_MAX);
    } else if (!strcmp(flag, "--temperature")) {
      all.sampling.temperature = (float)take_real(&word);
    } else if (!strcmp(flag, "--top-p")) {
      all.sampling.top_p = (float)take_real(&word);
    } else if (!strcmp(flag, "--top-k")) {
      all.sampling.top_k = (int32_t)take_integer(&word, INT32_MAX);
    } else if (!strcmp(flag, "--seed")) {
      all.sampling.seed = take_seed(&word);
      all.sampling.has_seed = 1;
    } else if (!strcmp(flag, "--repeat")) {
      all.runs = (int32_t)take_integer(&word, INT32_MAX);
    } else if (!strcmp(flag, "--stream")) {
      all.streams = true;
    } else {
      refuse("unknown argument '%s'", flag);
    }
  }
  if (!all.model.model_path || !*all.model.model_path) refuse("--model <dir> is required");
  if (!all.prompt) refuse("--prompt \"<text>\" is required");
  if (all.runs < 1) all.runs = 1;
  return all;
}

static bool succeeded(const char* action, vllm_status status) {
  if (status != VLLM_OK) report("%s failed (status %d): %s", action, status, vllm_last_error());
  return status == VLLM_OK;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static bool complete(vllm_engine* engine, const Arguments* all) {
  for (int32_t run = 0; run < all->runs; ++run) {
    vllm_completion result;
    const double start = now();
    const vllm_status status = vllm_complete(engine, all->prompt, &all->sampling, &result);
    const double seconds = now() - start;
    if (!succeeded("completion", status)) return false;
    if (run == 0) {
      puts(result.text);
      fflush(stdout);
    }
    report("run=%d/%d finish_reason=%s prompt_tokens=%d completion_tokens=%d secs=%.3f tok_s=%.3f",
           run + 1, all->runs, result.finish_reason ? result.finish_reason : "(none)",
           result.prompt_tokens, result.completion_tokens, seconds,
           result.completion_tokens / seconds);
    vllm_completion_free(&result);
  }
  return true;
}

static bool print_delta(const char* text, bool finished, void* file) {
  (void)finished;
  return fputs(text, file) != EOF && fflush(file) == 0;
}

static bool stream(vllm_engine* engine, const Arguments* all) {
  if (all->runs > 1) report("--repeat with --stream not supported; using 1");
  const vllm_status status =
      vllm_complete_stream(engine, all->prompt, &all->sampling, print_delta, stdout);
  print_delta("\n", true, stdout);
  return succeeded("streaming completion", status);
}

int main(int count, char** words) {
  const Arguments all = parse(words + (count > 0));
  vllm_engine* engine;
  report("loading model from %s", all.model.model_path);
  if (!succeeded("model load", vllm_engine_load(&all.model, &engine))) return 1;
  const bool has_run = all.streams ? stream(engine, &all) : complete(engine, &all);
  vllm_engine_free(engine);
  return has_run ? 0 : 1;
}
