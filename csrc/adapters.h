// Applies LoRA adapters. Each row of a step may add a different update to a layer's output.
#pragma once

#include <optional>

#include "kernels.h"

namespace tokenmill {

class Program;

// Describes a layer that an adapter may change. An embedding has an input for each token.
struct Site {
  int outputs, inputs;
  bool is_embedding;
};

struct LowRank {
  Matrix lora_a;  // for an embedding, a table with a row for each token
  LoraB lora_b;
  // For DoRA and trained biases, an output becomes output * gain + shift before the update.
  std::vector<float> gains = {}, shifts = {};  // both empty, or one for each output
};

struct Adapter {
  const Program* program;                     // whose shapes it was checked against
  std::vector<std::optional<LowRank>> sites;  // for each linear layer of that program
};

// Groups a step's rows by adapter, so that each adapter is read once.
class AdaptedRows {
 public:
  void clear() { groups_.clear(); }
  void add(const Adapter& adapter, int first_row, int count);
  // Adds the updates to products that share an input, and whose sites follow one another.
  void apply(const Kernels& kernels, Workspace& workspace, size_t first_site,
             std::span<const Projection> products);
  void apply_to_embeddings(const Kernels& kernels, Workspace& workspace, size_t site,
                           std::span<const int> tokens, Rows out);

 private:
  struct Group {
    const Adapter* adapter;
    std::vector<int> rows;
  };

  std::vector<Group> groups_;
  std::vector<float> scratch_;
};

}  // namespace tokenmill
