// A mixture of experts: routes each row, and runs every chosen expert once on all of its rows.
#pragma once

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
  Weights gate, up, down;
};

struct Routing {
  int top_k;
  bool is_sigmoid;  // or else a softmax over all the experts
  bool normalizes;  // the chosen experts' weights add up to 1
  // Experts are chosen from the best `top_groups`. A group is as good as its best few together.
  int groups, top_groups, judged_by;
  std::vector<float> choice_bias;  // for each expert: counts in choosing it, but not in its weight
  std::vector<float> scales;       // for each expert: multiplies its weight
};

class Mixture {
 public:
  // Each has a row for each expert that each token may choose.
  struct Room {
    Rows gate, up, down;
  };

  Mixture(std::vector<Expert> experts, Routing routing, Activation activation)
      : experts_(std::move(experts)), routing_(std::move(routing)), activation_(activation) {}

  void run(const Kernels& kernels, Workspace& workspace, Rows x, Rows scores, Room room, Rows out);

 private:
  struct Choice {
    int expert;
    float weight;
    int place;  // its row in the room
  };

  void route(const float* logits, Choice* choices) const;
  void group_by_expert();

  std::vector<Expert> experts_;
  Routing routing_;
  Activation activation_;
  std::vector<Choice> choices_;  // by row, and then best first
  std::vector<int> picks_;       // by place: the row of x
  std::vector<int> starts_;      // by expert: its first place
};

}  // namespace tokenmill
