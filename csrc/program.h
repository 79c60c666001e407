// Holds a forward pass as a list of operations, which is recorded once and replayed in every step.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "adapters.h"
#include "experts.h"
#include "kernels.h"

namespace tokenmill {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

// This ticket lock is taken in order of arrival, so that no model starves another of threads.
class FairMutex {
 public:
  void lock() {
    const uint32_t ticket = next_++;
    for (uint32_t served; (served = served_) != ticket;) served_.wait(served);
  }
  void unlock() {
    ++served_;
    served_.notify_all();
  }

 private:
  std::atomic<uint32_t> next_{0}, served_{0};
};

// Holds one tier's kernels and the threads that run them. Hold the mutex to use the workspace.
struct Device {
  Device(const Kernels& kernels, int threads) : kernels(kernels), workspace(threads) {}

  const Kernels& kernels;
  Workspace workspace;
  FairMutex mutex;
};

// Views an image's features, for consecutive rows.
struct ImageEmbeddings {
  int first_row;
  std::span<const float> features;
};

// Holds the image embeddings and positions of a chunk that has images.
struct ImageInputs {
  std::vector<ImageEmbeddings> embeddings;
  std::vector<int> coordinates;  // three M-RoPE positions for each token, or none for text
};

// Says what a step computes for one sequence. Its last `outputs` tokens get logits.
struct Chunk {
  std::vector<int> tokens;
  int first_position, outputs;
  std::vector<std::vector<int>> tables;  // a block behind every window is not looked at
  // These are the recurrent state to resume from, unless the chunk starts at position 0, and then
  // the states to save. The last is at the chunk's end.
  std::vector<StateMark> states;
  const Adapter* adapter = nullptr;
  ImageInputs images{};
  int visible_end = 0;  // as in Span
  int token_type = 0;
};

// Says which of a token's numbers selects its row of a table.
enum class Index { token, position, token_type };

class Program {
 public:
  using TensorId = size_t;

  using Floats = std::vector<float>;

  struct LinearTarget {
    Weights weights;
    TensorId out;
  };

  Program(Device& device, int max_tokens);

  // Makes a tensor with a row for each of the step's tokens, or for each of its outputs.
  TensorId tensor(int width, bool per_output);

  // Each of these appends an operation. A `scratch` tensor holds only temporary values.
  void embed(const Matrix& table, Index index, TensorId out);
  // The table has the rows from `first` on, and any other token gets zeros.
  void embed_part(const Matrix& table, int first, TensorId out);
  // Lets adapters change x, which holds the tokens' embeddings, in place. Returns its site.
  size_t adapt_embedding(TensorId x, int vocab_size);
  // Takes the next columns of the rows that come with a step.
  void receive(TensorId out);
  // The caller fills `out` from x, in the middle of each step.
  void exchange(TensorId x, std::function<void(Rows, Rows)> fill, TensorId out);
  // Features come in `parts`, each as wide as x. The first replaces a row, and others add to it.
  void add_image_embeddings(TensorId x, int part, int parts, TensorId out);
  // Returns the first of the targets' sites, by which an adapter knows them.
  size_t linear(TensorId x, std::vector<LinearTarget> targets);
  void linear_by_head(TensorId x, std::vector<Matrix> matrices, TensorId scratch, TensorId out);
  void experts(TensorId x, TensorId scores, std::vector<Expert> experts, Routing routing,
               Activation activation, TensorId scratch, TensorId out);
  void normalize(TensorId x, int width, Floats weight, Floats bias, float epsilon, bool centered,
                 TensorId out);
  void add(TensorId a, TensorId b, float b_scale, TensorId out);
  void activate(TensorId x, Activation activation, std::optional<TensorId> times, TensorId out);
  void columns(TensorId x, int first, TensorId out);
  void join_heads(TensorId a, TensorId b, int heads, TensorId out);
  // `axes` names the coordinate that rotates each pair. It is empty for plain RoPE.
  // The magnitude grows with the logarithm of how many periods have passed.
  void rotary_angles(Floats frequencies, std::vector<int> axes, float magnitude, float growth,
                     int period, TensorId out);
  void rotate(TensorId x, TensorId angles, int head_dim, TensorId out);
  void store_kv(TensorId keys, TensorId values, const KvLayer& cache);
  void attend(TensorId queries, const KvLayer& cache, float scale, float cap, Floats sinks,
              TensorId out);
  // Each token attends to its own group of tokens, and to the `top_k` that the indexer ranks best.
  void attend_sparse(TensorId queries, const KvLayer& cache, float scale, TensorId index_queries,
                     const KvLayer& index, int top_k, TensorId out);
  // The weights are [channel][tap].
  void convolve(TensorId x, const StateLayer& state, Floats weights, Floats bias, int dilation,
                bool applies_silu, TensorId out);
  // It has either `beta`, as DeltaNet does, or `skip`, as Mamba does.
  void recur(TensorId qkv, TensorId dt, std::optional<TensorId> beta, const StateLayer& state,
             const RecurrentHeads& heads, Floats decay_rate, Floats dt_bias, Floats skip,
             std::pair<float, float> dt_limit, TensorId out);
  void mix_streams(TensorId x, TensorId gates, TensorId out);
  void add_to_streams(TensorId x, TensorId addend, TensorId weights, TensorId out);
  void dot_by_head(TensorId a, TensorId b, TensorId out);
  void select_outputs(TensorId x, TensorId out);

  // From now on, a linear layer that writes this tensor computes only about its first `count`
  // columns, and fills the others with minus infinity.
  void limit_columns(TensorId id, int count);

  // Starts a new segment, which takes all later operations.
  void begin_segment() { segments_.emplace_back(); }

  // Runs one step through a segment. Throws if it is malformed, before anything is written, or if
  // it is interrupted. `received` has a row for each token, if the segment receives any.
  void run(const std::vector<Chunk>& chunks, std::span<const float> received = {},
           size_t segment = 0);
  // Ends the step in progress at its next operation, and refuses later ones.
  void interrupt() { interrupted_ = true; }

  // Gives the adapter an update for a site. `words` is the size of its B matrix.
  void adapt(Adapter& adapter, size_t site, const LowRank& update, size_t words) const;
  const Site& site(size_t index) const { return sites_.at(index); }
  // Gives a site's update a gain and a shift for each output.
  void rescale(Adapter& adapter, size_t site, std::vector<float> gains,
               std::vector<float> shifts) const;

  // Returns a tensor as the last step left it.
  Rows rows(TensorId id) const;
  Device& device() const { return device_; }

 private:
  struct Tensor {
    std::shared_ptr<float> data;
    int width;
    bool per_output;
    int computed_width = width;
  };

  struct Segment {
    std::vector<std::pair<TensorId, std::function<void()>>> operations;
    size_t received_width = 0;
  };

  void require_shape(TensorId id, int64_t width, bool per_output) const;
  void require_alike(TensorId id, TensorId other) const;
  void require_weights(Weights& weights, int outputs, int inputs) const;
  void use_cache(const KvLayer& cache);
  void use_state(const StateLayer& state, size_t floats);
  int count_query_heads(TensorId queries, const KvLayer& cache, TensorId out) const;
  void check_tables(const Chunk& chunk) const;
  void check_states(const Chunk& chunk) const;
  void load_images(const Chunk& chunk, int first_row);
  void load_step(const std::vector<Chunk>& chunks);
  // Appends an operation, which is skipped in a step where `out` has no rows.
  void record(TensorId out, std::function<void()> operation);

  Device& device_;
  const Kernels& kernels_;
  Workspace& workspace_;
  const int max_tokens_;
  // These bound a step's indexes. Without a recurrent layer there are no slots.
  int vocabulary_ = INT32_MAX, context_ = 1 << 30, num_token_types_ = INT32_MAX;
  int blocks_ = INT32_MAX, slots_ = 0;
  std::vector<int> windows_;  // by table: the widest window of its layers
  size_t feature_width_ = 0;
  std::vector<Site> sites_;
  // Where each linear operation's matrices lie, if they were packed in the order of their use.
  std::vector<std::span<const uint8_t>> products_;
  std::vector<Tensor> tensors_;
  std::vector<Segment> segments_{1};
  std::atomic<bool> interrupted_{false};

  std::vector<int> tokens_, positions_, token_types_, coordinates_, output_rows_;
  std::vector<ImageEmbeddings> image_embeddings_;
  std::vector<Span> spans_, output_spans_;
  AdaptedRows adapted_, adapted_outputs_;
  std::span<const float> received_;
};

}  // namespace tokenmill
