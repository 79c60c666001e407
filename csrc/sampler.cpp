#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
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
  std::vector<float> logits, weights, distances;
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

double mass_of(const Candidates& candidates) {
  return mass_of(candidates.begin(), candidates.end());
}

// Keeps the fewest first candidates whose weights reach `mass`, by bisection and without a sort.
void keep_mass(Candidates& candidates, double mass, auto comes_before) {
  auto first = candidates.begin(), last = candidates.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, comes_before);
    if (const double better = mass_of(first, middle); better >= mass) {
      last = middle;
    } else {
      mass -= better;
      first = middle;
    }
  }
  candidates.erase(last, candidates.end());
}

// Keeps the candidates whose information content is nearest to the entropy. That distance equals
// the one between a candidate's log weight and the expected log weight.
void keep_typical(Candidates& candidates, float typical_p, std::vector<float>& distances) {
  const double total = mass_of(candidates);
  double expected = 0;
  for (const auto [weight, token] : candidates) {
    distances[token] = std::log(weight);
    expected += double(weight) * distances[token];
  }
  expected /= total;
  for (const auto [weight, token] : candidates) {
    distances[token] = float(std::abs(distances[token] - expected));
  }
  keep_mass(candidates, typical_p * total, [&](Candidate a, Candidate b) {
    return std::pair(distances[a.token], a.token) < std::pair(distances[b.token], b.token);
  });
}

// Applies XTC: of the candidates whose probability reaches the threshold, only the worst stays.
void exclude_top_choices(Candidates& candidates, float threshold) {
  const double floor = threshold * mass_of(candidates);
  const auto top = std::partition(candidates.begin(), candidates.end(),
                                  [&](Candidate c) { return c.value < floor; });
  if (top == candidates.end()) return;
  *top = *std::max_element(top, candidates.end());
  candidates.erase(top + 1, candidates.end());
}

// Returns the standard deviation of the logits of the tokens that are not banned.
double deviation_of(const float* logits, int count, float peak) {
  double sum = 0, squares = 0;
  int allowed = 0;
  for (int token = 0; token < count; ++token) {
    if (logits[token] == -INFINITY) continue;
    const double gap = double(peak) - logits[token];
    sum += gap;
    squares += gap * gap;
    ++allowed;
  }
  const double mean = sum / allowed;
  return std::sqrt(std::max(squares / allowed - mean * mean, 0.0));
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

uint64_t noise_key(const Sampling& sampling, int position) {
  return hash(hash(mix(sampling.seed), sampling.choice), position);
}

// Returns a number from 0 up to 1 that is independent of every token's noise.
float coin(uint64_t key) { return float(mix(key) >> 40) * 0x1p-24f; }

// Samples with the Gumbel-max trick, in the form that takes the lowest exponential noise divided by
// weight. The noise is hashed from the seed, choice, position and token id alone.
int gumbel_max(const Candidates& candidates, uint64_t key) {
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
      request.allowed.empty() && request.penalties.empty())
    return logits;
  scratch.logits.assign(logits, logits + round_up(vocabulary, kGroup));
  scratch.counts.resize(vocabulary);
  for (const auto& [token, bias] : request.sampling->logit_bias) scratch.logits[token] += bias;
  for (int token : request.banned) scratch.logits[token] = -INFINITY;
  penalize(request, scratch.logits.data(), scratch.counts);
  for (const auto& [token, penalty] : request.penalties) {
    if (token >= 0 && token < vocabulary) scratch.logits[token] -= penalty;
  }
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

  // The best token's weight is 1, which makes min_p and top_n_sigma plain floors.
  float* weights = scratch.weights.data();
  double total = kernels.exponentiate(logits, vocabulary, peak, 1 / sampling.temperature, weights);
  float min_p = sampling.min_p;
  if (sampling.top_n_sigma > 0) {
    const double gap = sampling.top_n_sigma * deviation_of(logits, vocabulary, peak);
    min_p = std::max(min_p, float(std::exp(-gap / sampling.temperature)));
  }
  const bool truncated = sampling.top_k > 0 || min_p > 0 || sampling.typical_p < 1;
  float floor = std::nextafter(min_p, 0.0f);
  // Tokens below this cannot be in the nucleus, since all of them together weigh too little.
  if (!truncated) floor = float(0.5 * (1 - sampling.top_p) * total / vocabulary);
  Candidates& candidates = scratch.candidates;
  select_best(weights, vocabulary, floor, sampling.top_k > 0 ? sampling.top_k : vocabulary,
              candidates);
  if (sampling.typical_p < 1) {
    scratch.distances.resize(vocabulary);
    keep_typical(candidates, sampling.typical_p, scratch.distances);
  }
  if (sampling.top_p < 1) {
    if (truncated) total = mass_of(candidates);
    keep_mass(candidates, sampling.top_p * total, std::less());
  }
  const uint64_t key = noise_key(sampling, request.position);
  if (coin(key) < sampling.xtc_probability) exclude_top_choices(candidates, sampling.xtc_threshold);
  return gumbel_max(candidates, key);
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
