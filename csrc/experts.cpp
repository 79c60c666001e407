#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tokenmill {
namespace {

// Moves the `count` best candidates to the front, best first. Ties keep the lower index, and unlike
// a sort it is safe with NaNs.
void choose_best(std::vector<int>& candidates, int count, const std::vector<float>& keys) {
  for (auto next = candidates.begin(); next != candidates.begin() + count; ++next) {
    const auto best =
        std::max_element(next, candidates.end(), [&](int a, int b) { return keys[a] < keys[b]; });
    std::rotate(next, best, best + 1);
  }
}

std::vector<int> iota_vector(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// Returns the experts of the best groups.
std::vector<int> eligible(const Routing& routing, const std::vector<float>& keys) {
  if (routing.top_groups == routing.groups) return iota_vector(0, int(keys.size()));
  const int size = int(keys.size()) / routing.groups;
  std::vector<float> group_keys(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    std::vector<int> members = iota_vector(group * size, size);
    choose_best(members, routing.group_top_k, keys);
    for (int i = 0; i < routing.group_top_k; ++i) group_keys[group] += keys[members[i]];
  }
  std::vector<int> groups = iota_vector(0, routing.groups), experts;
  choose_best(groups, routing.top_groups, group_keys);
  for (int i = 0; i < routing.top_groups * size; ++i) {
    experts.push_back(groups[i / size] * size + i % size);
  }
  return experts;
}

Rows part_of(const Rows& rows, int first, int count) {
  return {rows[first], count, rows.width, rows.stride};
}

}  // namespace

void Mixture::route(const float* logits, ChosenExpert* choices) const {
  std::vector<float> scores(logits, logits + experts_.size());
  const float peak = *std::ranges::max_element(scores);
  for (float& score : scores) {
    score = routing_.is_sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - peak);
  }
  const float total = routing_.is_sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0f);
  std::vector<float> keys = routing_.choice_bias;
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] /= total;
    keys[i] += scores[i];
  }

  std::vector<int> chosen = eligible(routing_, keys);
  choose_best(chosen, routing_.top_k, keys);
  float sum = routing_.normalizes ? 1e-20f : 1;
  for (int k = 0; routing_.normalizes && k < routing_.top_k; ++k) sum += scores[chosen[k]];
  for (int k = 0; k < routing_.top_k; ++k) {
    choices[k] = {chosen[k], scores[chosen[k]] / sum * routing_.scales[chosen[k]], 0};
  }
}

void Mixture::group_by_expert() {
  starts_.assign(experts_.size() + 1, 0);
  for (ChosenExpert& choice : choices_) choice.slot = starts_[choice.expert + 1]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  picks_.resize(choices_.size());
  for (size_t i = 0; i < choices_.size(); ++i) {
    choices_[i].slot += starts_[choices_[i].expert];
    picks_[choices_[i].slot] = int(i / routing_.top_k);
  }
}

void Mixture::run(const Kernels& kernels, Workspace& workspace, Rows x, Rows scores,
                  Buffers scratch, Rows out) {
  const size_t top_k = routing_.top_k;
  choices_.resize(x.count * top_k);
  workspace.pool.run(x.count, [&](int row) { route(scores[row], &choices_[row * top_k]); });
  group_by_expert();

  std::vector<Projection> gate_ups, downs;
  for (size_t index = 0; index < experts_.size(); ++index) {
    const auto& [gate, up, down] = experts_[index];
    const int first = starts_[index], count = starts_[index + 1] - first;
    if (count == 0) continue;
    gate_ups.push_back(
        (gate ? *gate : up).on(x, part_of(scratch.gate, first, count), &picks_[first]));
    if (gate) gate_ups.push_back(up.on(x, part_of(scratch.up, first, count), &picks_[first]));
    downs.push_back(
        down.on(part_of(scratch.gate, first, count), part_of(scratch.down, first, count)));
  }
  kernels.linear(workspace, gate_ups);
  kernels.activate(workspace, scratch.gate, activation_, experts_[0].gate ? &scratch.up : nullptr,
                   scratch.gate);
  kernels.linear(workspace, downs);

  // A row's experts are added best first, whichever other rows they served.
  workspace.pool.run(x.count, [&](int row) {
    float* __restrict sum = out[row];
    std::fill_n(sum, out.width, 0.0f);
    for (const ChosenExpert& choice : std::span(&choices_[row * top_k], top_k)) {
      const float* __restrict output = scratch.down[choice.slot], weight = choice.weight;
      for (int i = 0, width = out.width; i < width; ++i) sum[i] += weight * output[i];
    }
  });
}

}  // namespace tokenmill
