// From a row of logits to a token and its log-probabilities.
#pragma once

#include <utility>

#include "program.h"

namespace tokenmill {

// How one sequence samples, for its whole life.
struct Sampling {
  float temperature, top_p, min_p;
  int top_k;  // 0 for all
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  uint64_t seed;
  int choice;
};

// One row's job: to draw a token or, where `sampling` is null, only to score `token`.
struct Draw {
  int row;
  const Sampling* sampling;
  int token;
  int position;
  int top_logprobs;  // -1 for no log-probabilities at all
  std::vector<int> banned;
  std::vector<int> history;  // for the penalties: the prompt, then the output
  int prompt_length;
  std::vector<uint8_t> allowed;  // a bit for each token, or empty for all
};

struct Drawn {
  int token = -1;  // stays so where the logits are not finite, or every token is banned
  // These describe the model's own distribution, before any setting.
  float logprob = 0;
  int rank = 0;
  std::vector<std::pair<int, float>> top;
};

std::vector<Drawn> sample(Device& device, Rows logits, const std::vector<Draw>& draws);

}  // namespace tokenmill
