#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tokenmill {
namespace {

struct Candidate {
  float value;
  int token;

  // The best sorts first. Ties go to the lower id, so the order is total.
  bool operator<(const Candidate& other) const {
    return value != other.value ? value > other.value : token < other.token;
  }
};

using Candidates = std::vector<Candidate>;

struct Scratch {
  std::vector<float> logits, weights;
  std::vector<int> counts;
  Candidates candidates;
};

// Finds the best `limit` of the values above `floor`, in linear time and in no particular order.
void select_best(const float* values, int count, float floor, size_t limit, Candidates& best) {
  best.clear();
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + (limit - 1), best.end());
    best.resize(limit);
    floor = best.back().value;
  };
  for (int token = 0; token < count; ++token) {
    if (values[token] <= floor) [[likely]] {
      continue;
    }
    best.push_back({values[token], token});
    if (best.size() == 2 * limit + 64) trim();
  }
  if (best.size() > limit) trim();
}

double mass_of(Candidates::const_iterator first, Candidates::const_iterator last) {
  return std::accumulate(first, last, 0.0, [](double sum, Candidate c) { return sum + c.value; });
}

// Keeps the fewest best candidates whose weights reach `mass`, by bisection and without a sort.
void keep_nucleus(Candidates& candidates, double mass) {
  auto first = candidates.begin(), last = candidates.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    if (const double better = mass_of(first, middle); better >= mass) {
      last = middle;
    } else {
      mass -= better;
      first = middle;
    }
  }
  candidates.erase(last, candidates.end());
}

// Applies the finalizer of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t hash(uint64_t key, int value) {
  return mix(key + (uint64_t(value) + 1) * 0x9e3779b97f4a7c15);
}

// Samples with the Gumbel-max trick, in the form that takes the lowest exponential noise divided by
// weight. The noise is hashed from the seed, choice, position and token id alone.
int gumbel_max(const Candidates& candidates, const Sampling& sampling, int position) {
  const uint64_t key = hash(hash(mix(sampling.seed), sampling.choice), position);
  double lowest = INFINITY;
  int winner = -1;
  for (const auto [weight, token] : candidates) {
    const double uniform = (double(int64_t(hash(key, token) >> 12)) + 0.5) * 0x1p-52;
    if (uniform > lowest * weight) continue;  // the noise is at least `uniform`, so skip the log
    if (const double score = -std::log1p(-uniform) / weight; score < lowest) {
      lowest = score;
      winner = token;
    }
  }
  return winner;
}

void penalize(const SampleRequest& request, float* logits, std::vector<int>& counts) {
  const Sampling& sampling = *request.sampling;
  // A token counts once for being in the history, and once more for each time in the output.
  for (int token : request.history) counts[token] = 1;
  for (size_t i = request.prompt_length; i < request.history.size(); ++i)
    ++counts[request.history[i]];
  for (int token : request.history) {
    const int generated = std::exchange(counts[token], 0) - 1;
    if (generated < 0) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (generated > 0)
      logit -= sampling.presence_penalty + sampling.frequency_penalty * float(generated);
  }
}

const float* adjust(const SampleRequest& request, const float* logits, int vocabulary,
                    Scratch& scratch) {
  if (request.sampling->logit_bias.empty() && request.banned.empty() && request.history.empty() &&
      request.allowed.empty())
    return logits;
  scratch.logits.assign(logits, logits + round_up(vocabulary, kGroup));
  scratch.counts.resize(vocabulary);
  for (const auto& [token, bias] : request.sampling->logit_bias) scratch.logits[token] += bias;
  for (int token : request.banned) scratch.logits[token] = -INFINITY;
  penalize(request, scratch.logits.data(), scratch.counts);
  for (int first = 0; !request.allowed.empty() && first < vocabulary; first += 8) {
    const uint8_t bits = request.allowed[first / 8];
    for (int i = 0; bits != 0xff && i < 8; ++i) {
      scratch.logits[first + i] = bits >> i & 1 ? scratch.logits[first + i] : -INFINITY;
    }
  }
  return scratch.logits.data();
}

int choose(const Kernels& kernels, const SampleRequest& request, const float* raw, int vocabulary,
           Scratch& scratch) {
  const Sampling& sampling = *request.sampling;
  const float* logits = adjust(request, raw, vocabulary, scratch);
  const float peak = kernels.maximum(logits, vocabulary);
  if (!std::isfinite(peak)) return -1;
  if (sampling.temperature == 0) return int(std::find(logits, logits + vocabulary, peak) - logits);

  // The best token's weight is 1, which makes min_p a plain floor.
  float* weights = scratch.weights.data();
  double total = kernels.exponentiate(logits, vocabulary, peak, 1 / sampling.temperature, weights);
  const bool truncated = sampling.top_k > 0 || sampling.min_p > 0;
  float floor = std::nextafter(sampling.min_p, 0.0f);
  // Tokens below this cannot be in the nucleus, since all of them together weigh too little.
  if (!truncated) floor = float(0.5 * (1 - sampling.top_p) * total / vocabulary);
  select_best(weights, vocabulary, floor, sampling.top_k > 0 ? sampling.top_k : vocabulary,
              scratch.candidates);
  if (sampling.top_p < 1) {
    if (truncated) total = mass_of(scratch.candidates.begin(), scratch.candidates.end());
    keep_nucleus(scratch.candidates, sampling.top_p * total);
  }
  return gumbel_max(scratch.candidates, sampling, request.position);
}

SampleResult sample_row(const Kernels& kernels, const SampleRequest& request, const float* logits,
                        int vocabulary) {
  thread_local Scratch scratch;
  scratch.weights.resize(round_up(vocabulary, kGroup));
  SampleResult result;
  result.token =
      request.sampling ? choose(kernels, request, logits, vocabulary, scratch) : request.token;
  if (result.token < 0 || request.top_logprobs < 0) return result;

  const float peak = kernels.maximum(logits, vocabulary), sampled_logit = logits[result.token];
  if (!std::isfinite(peak)) return {};
  const double log_total =
      peak + std::log(kernels.exponentiate(logits, vocabulary, peak, 1, scratch.weights.data()));
  result.logprob = float(sampled_logit - log_total);
  result.rank = 1 + int(std::count_if(logits, logits + vocabulary,
                                      [&](float x) { return x > sampled_logit; }));
  if (request.top_logprobs == 0) return result;
  select_best(logits, vocabulary, -INFINITY, request.top_logprobs, scratch.candidates);
  std::sort(scratch.candidates.begin(), scratch.candidates.end());
  for (const auto [logit, token] : scratch.candidates) {
    result.top.emplace_back(token, float(logit - log_total));
  }
  return result;
}

void check(const SampleRequest& request, Rows logits) {
  const auto require_token = [&](int token) {
    require(token >= 0 && token < logits.width, "token id out of range");
  };
  require(request.row >= 0 && request.row < logits.count, "the step has no such row of logits");
  if (!request.sampling) return require_token(request.token);
  require(request.allowed.empty() || request.allowed.size() * 8 >= size_t(logits.width),
          "the mask is too short");
  for (int token : request.banned) require_token(token);
  for (int token : request.history) require_token(token);
  for (const auto& [token, bias] : request.sampling->logit_bias) require_token(token);
}

}  // namespace

std::vector<SampleResult> sample(Device& device, Rows logits,
                                 const std::vector<SampleRequest>& requests) {
  for (const SampleRequest& request : requests) check(request, logits);
  std::vector<SampleResult> results(requests.size());
  const std::scoped_lock lock(device.mutex);
  device.workspace.pool.run(int(requests.size()), [&](int i) {
    results[i] = sample_row(device.kernels, requests[i], logits[requests[i].row], logits.width);
  });
  return results;
}

}  // namespace tokenmill
