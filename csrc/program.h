// A model's forward pass as a list of operations, recorded once and replayed for every step.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "kernels.h"

namespace tokenmill {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// One tier's kernels and the threads that run them. Hold the mutex to use the workspace.
struct Device {
  Device(const Kernels& kernels, int threads) : kernels(kernels), workspace(threads) {}

  const Kernels& kernels;
  Workspace workspace;
  std::mutex mutex;
};

// What a step computes for one sequence. Its last `outputs` tokens get logits.
struct Chunk {
  std::vector<int> tokens;
  int first_position, outputs;
  std::vector<int> blocks;
};

class Program {
 public:
  using TensorId = size_t;

  struct LinearTarget {
    Matrix matrix;
    std::vector<float> bias;  // empty for none
    TensorId out;
  };

  Program(Device& device, int max_tokens);

  // Makes a tensor with a row for each of the step's tokens, or for each of its outputs.
  TensorId tensor(int width, bool per_output);

  void embed(const Matrix& table, TensorId out);
  void linear(TensorId x, std::vector<LinearTarget> targets);
  void rms_norm(TensorId x, std::vector<float> weight, float epsilon, TensorId out);
  void add(TensorId a, TensorId b, TensorId out);
  void silu_gate(TensorId gate, TensorId up, TensorId out);
  void rotary_angles(std::vector<float> frequencies, float magnitude, TensorId out);
  void rotate(TensorId x, TensorId angles, int head_dim, TensorId out);
  void store_kv(TensorId keys, TensorId values, const KvLayer& cache);
  void attend(TensorId queries, const KvLayer& cache, float scale, TensorId out);
  void select_outputs(TensorId x, TensorId out);

  // Runs one step. Throws if it is malformed, before anything is written, or if it is interrupted.
  void run(const std::vector<Chunk>& chunks);
  // Ends the step in progress at its next operation, and refuses later ones.
  void interrupt() { interrupted_ = true; }

  // A tensor as the last step left it.
  Rows rows(TensorId id) const;
  Device& device() const { return device_; }

 private:
  struct Tensor {
    std::shared_ptr<float> data;
    int width;
    bool per_output;
  };

  void require_shape(TensorId id, int width, bool per_output) const;
  void require_alike(TensorId id, TensorId other) const;
  void load_step(const std::vector<Chunk>& chunks);
  // Appends an operation, which is skipped in a step where `out` has no rows.
  void record(TensorId out, std::function<void()> operation);

  Device& device_;
  const Kernels& kernels_;
  Workspace& workspace_;
  const int max_tokens_;
  int vocabulary_ = INT32_MAX, blocks_ = INT32_MAX;  // the bounds on a step's indexes
  std::vector<Tensor> tensors_;
  std::vector<std::pair<TensorId, std::function<void()>>> operations_;
  std::atomic<bool> interrupted_{false};

  std::vector<int> tokens_, positions_, output_rows_;
  std::vector<Span> spans_;
};

}  // namespace tokenmill
