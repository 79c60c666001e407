#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tokenmill {
namespace {

// Moves the `count` best candidates to the front, best first. Ties keep the lower index, and a NaN
// cannot make it go wrong, as it could a sort.
void choose_best(std::vector<int>& candidates, int count, const std::vector<float>& merits) {
  for (auto next = candidates.begin(); next != candidates.begin() + count; ++next) {
    const auto best = std::max_element(next, candidates.end(),
                                       [&](int a, int b) { return merits[a] < merits[b]; });
    std::rotate(next, best, best + 1);
  }
}

std::vector<int> counting(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// The experts of the best groups.
std::vector<int> eligible(const Routing& routing, const std::vector<float>& merits) {
  if (routing.top_groups == routing.groups) return counting(0, int(merits.size()));
  const int size = int(merits.size()) / routing.groups;
  std::vector<float> group_merits(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    std::vector<int> members = counting(group * size, size);
    choose_best(members, routing.judged_by, merits);
    for (int i = 0; i < routing.judged_by; ++i) group_merits[group] += merits[members[i]];
  }
  std::vector<int> groups = counting(0, routing.groups), experts;
  choose_best(groups, routing.top_groups, group_merits);
  for (int i = 0; i < routing.top_groups * size; ++i) {
    experts.push_back(groups[i / size] * size + i % size);
  }
  return experts;
}

Rows part_of(const Rows& rows, int first, int count) {
  return {rows[first], count, rows.width, rows.stride};
}

}  // namespace

void Mixture::route(const float* logits, Choice* choices) const {
  std::vector<float> scores(logits, logits + experts_.size());
  const float peak = *std::ranges::max_element(scores);
  for (float& score : scores) {
    score = routing_.is_sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - peak);
  }
  const float total = routing_.is_sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0f);
  std::vector<float> merits = routing_.choice_bias;
  for (size_t i = 0; i < scores.size(); ++i) merits[i] += scores[i] /= total;

  std::vector<int> chosen = eligible(routing_, merits);
  choose_best(chosen, routing_.top_k, merits);
  float sum = routing_.normalizes ? 1e-20f : 1;
  for (int k = 0; routing_.normalizes && k < routing_.top_k; ++k) sum += scores[chosen[k]];
  for (int k = 0; k < routing_.top_k; ++k) {
    choices[k] = {chosen[k], scores[chosen[k]] / sum * routing_.scales[chosen[k]], 0};
  }
}

void Mixture::group_by_expert() {
  starts_.assign(experts_.size() + 1, 0);
  for (Choice& choice : choices_) choice.place = starts_[choice.expert + 1]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  picks_.resize(choices_.size());
  for (size_t i = 0; i < choices_.size(); ++i) {
    choices_[i].place += starts_[choices_[i].expert];
    picks_[choices_[i].place] = int(i / routing_.top_k);
  }
}

void Mixture::run(const Kernels& kernels, Workspace& workspace, Rows x, Rows scores, Room room,
                  Rows out) {
  const size_t top_k = routing_.top_k;
  choices_.resize(x.count * top_k);
  workspace.pool.run(x.count, [&](int row) { route(scores[row], &choices_[row * top_k]); });
  group_by_expert();

  std::vector<Projection> widening, narrowing;
  for (size_t index = 0; index < experts_.size(); ++index) {
    const auto& [gate, up, down] = experts_[index];
    const int first = starts_[index], count = starts_[index + 1] - first;
    if (count == 0) continue;
    widening.push_back(gate.on(x, part_of(room.gate, first, count), &picks_[first]));
    widening.push_back(up.on(x, part_of(room.up, first, count), &picks_[first]));
    narrowing.push_back(
        down.on(part_of(room.gate, first, count), part_of(room.down, first, count)));
  }
  kernels.linear(workspace, widening);
  kernels.activate(workspace, room.gate, activation_, &room.up, room.gate);
  kernels.linear(workspace, narrowing);

  // A row's experts are added best first, whichever other rows they served.
  workspace.pool.run(x.count, [&](int row) {
    float* __restrict sum = out[row];
    std::fill_n(sum, out.width, 0.0f);
    for (const Choice& choice : std::span(&choices_[row * top_k], top_k)) {
      const float* __restrict answer = room.down[choice.place], weight = choice.weight;
      for (int i = 0, width = out.width; i < width; ++i) sum[i] += weight * answer[i];
    }
  });
}

}  // namespace tokenmill
