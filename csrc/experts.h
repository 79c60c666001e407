// Routes each row to its experts, and runs every chosen expert once on all of its rows.
#pragma once

#include <optional>

#include "kernels.h"

namespace tokenmill {

struct Weights {
  Matrix matrix;
  std::vector<float> bias;  // empty for none

  Projection on(Rows x, Rows out, const int* picks = nullptr) const {
    return {matrix, bias.empty() ? nullptr : bias.data(), x, out, picks};
  }
};

struct Expert {
  std::optional<Weights> gate;  // without one, the activation applies to the up projection
  Weights up, down;
};

struct Routing {
  int top_k;
  bool is_sigmoid;  // if false, a softmax over all the experts
  bool normalizes;  // the chosen experts' weights add up to 1
  // Experts are chosen from the best `top_groups`. A group scores the sum of its top `group_top_k`.
  int groups, top_groups, group_top_k;
  std::vector<float> choice_bias;  // for each expert: counts in choosing it, but not in its weight
  std::vector<float> scales;       // for each expert: multiplies its weight
};

class Mixture {
 public:
  // Each of these has a row for each expert that each token may choose.
  struct Buffers {
    Rows gate, up, down;
  };

  Mixture(std::vector<Expert> experts, Routing routing, Activation activation)
      : experts_(std::move(experts)), routing_(std::move(routing)), activation_(activation) {}

  void run(const Kernels& kernels, Workspace& workspace, Rows x, Rows scores, Buffers scratch,
           Rows out);

 private:
  struct ChosenExpert {
    int expert;
    float weight;
    int slot;  // its row in the scratch tensors
  };

  void route(const float* logits, ChosenExpert* choices) const;
  void group_by_expert();

  std::vector<Expert> experts_;
  Routing routing_;
  Activation activation_;
  std::vector<ChosenExpert> choices_;  // by row, and then best first
  std::vector<int> picks_;             // by slot: the row of x
  std::vector<int> starts_;            // by expert: its first slot
};

}  // namespace tokenmill
