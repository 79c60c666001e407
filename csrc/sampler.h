// Samples a token from a row of logits, and computes its logprobs.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "program.h"

namespace tokenmill {

// Holds the sampling parameters of one sequence.
struct Sampling {
  float temperature, top_p, min_p;
  int top_k;                     // 0 for all
  float typical_p, top_n_sigma;  // off at 1, and at 0 or less
  float xtc_probability, xtc_threshold;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  uint64_t seed;
  int choice;  // the index among a request's n choices, which keys the noise with the seed
};

// Asks for a token to be sampled from a row or, if `sampling` is null, for `token` to be scored.
struct SampleRequest {
  int row;
  const Sampling* sampling;
  int token;
  int position;      // of the token in its sequence, which also keys the noise
  int top_logprobs;  // -1 for no log-probabilities at all
  std::vector<int> banned;
  std::vector<int> history;  // for the penalties: the prompt, then the output
  int prompt_length;
  std::vector<uint8_t> allowed;                  // a bit for each token, or empty for all
  std::vector<std::pair<int, float>> penalties;  // DRY's, to subtract from the logits
};

struct SampleResult {
  int token = -1;  // stays -1 if the logits are not finite, or every token is banned
  // These describe the model's distribution before any sampling parameter is applied.
  float logprob = 0;
  int rank = 0;  // 1 for the likeliest token
  std::vector<std::pair<int, float>> top;
};

std::vector<SampleResult> sample(Device& device, Rows logits,
                                 const std::vector<SampleRequest>& requests);

}  // namespace tokenmill
