#include "program.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

namespace tokenmill {
namespace {

constexpr int kMaxWidth = 1 << 24;

// Pages come from the system as they are touched, so rows that no step uses cost nothing.
std::shared_ptr<float> reserve_floats(size_t count) {
  const size_t bytes = count * sizeof(float);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<float*>(pages), [bytes](float* data) { munmap(data, bytes); }};
}

void pad(std::vector<float>& values) { values.resize(round_up(int(values.size()), kGroup)); }

}  // namespace

Program::Program(Device& device, int max_tokens)
    : device_(device),
      kernels_(device.kernels),
      workspace_(device.workspace),
      max_tokens_(max_tokens) {
  require(max_tokens > 0, "a step must hold at least one token");
}

Program::TensorId Program::tensor(int width, bool per_output) {
  require(width > 0 && width <= kMaxWidth, "tensor width out of range");
  tensors_.push_back(
      {reserve_floats(size_t(max_tokens_) * round_up(width, kGroup)), width, per_output});
  return tensors_.size() - 1;
}

Rows Program::rows(TensorId id) const {
  const Tensor& tensor = tensors_.at(id);
  const size_t count = tensor.per_output ? output_rows_.size() : tokens_.size();
  return {tensor.data.get(), int(count), tensor.width, round_up(tensor.width, kGroup)};
}

void Program::require_shape(TensorId id, int width, bool per_output) const {
  const Tensor& tensor = tensors_.at(id);
  require(tensor.width == width && tensor.per_output == per_output, "tensor shapes do not match");
}

void Program::require_alike(TensorId id, TensorId other) const {
  require_shape(id, tensors_.at(other).width, tensors_.at(other).per_output);
}

void Program::record(TensorId out, std::function<void()> operation) {
  operations_.emplace_back(out, std::move(operation));
}

void Program::embed(const Matrix& table, TensorId out) {
  require_shape(out, table.inputs, false);
  vocabulary_ = std::min(vocabulary_, table.outputs);
  record(out, [=, this] { kernels_.embed(workspace_, table, tokens_.data(), rows(out)); });
}

void Program::linear(TensorId x, std::vector<LinearTarget> targets) {
  const bool per_output = tensors_.at(x).per_output;
  for (LinearTarget& target : targets) {
    require_shape(x, target.matrix.inputs, per_output);
    require_shape(target.out, target.matrix.outputs, per_output);
    require(target.bias.empty() || int(target.bias.size()) == target.matrix.outputs,
            "bias has the wrong length");
    pad(target.bias);
  }
  // Matrices of one format share a pass, and with it the work of preparing the input.
  while (!targets.empty()) {
    const Format format = targets[0].matrix.format;
    const auto others = std::stable_partition(
        targets.begin(), targets.end(), [&](const auto& t) { return t.matrix.format == format; });
    record(x, [=, this, pass = std::vector(targets.begin(), others),
               projections = std::vector<Projection>()]() mutable {
      projections.clear();
      for (const auto& [matrix, bias, out] : pass) {
        projections.push_back({matrix, bias.empty() ? nullptr : bias.data(), rows(out)});
      }
      kernels_.linear(workspace_, rows(x), projections);
    });
    targets.erase(targets.begin(), others);
  }
}

void Program::rms_norm(TensorId x, std::vector<float> weight, float epsilon, TensorId out) {
  require_alike(out, x);
  require(int(weight.size()) == rows(x).width, "norm weight has the wrong length");
  pad(weight);
  record(out,
         [=, this] { kernels_.rms_norm(workspace_, rows(x), weight.data(), epsilon, rows(out)); });
}

void Program::add(TensorId a, TensorId b, TensorId out) {
  require_alike(b, a);
  require_alike(out, a);
  record(out, [=, this] { kernels_.add(workspace_, rows(a), rows(b), rows(out)); });
}

void Program::silu_gate(TensorId gate, TensorId up, TensorId out) {
  require_alike(up, gate);
  require_alike(out, gate);
  record(out, [=, this] { kernels_.silu_gate(workspace_, rows(gate), rows(up), rows(out)); });
}

void Program::rotary_angles(std::vector<float> frequencies, float magnitude, TensorId out) {
  const int pairs = int(frequencies.size());
  require_shape(out, 2 * pairs, false);
  record(out, [=, this] {
    const Rows angles = rows(out);
    workspace_.pool.run(angles.count, [&](int row) {
      for (int i = 0; i < pairs; ++i) {
        // Rounded to f32 first, as it was when the model was trained.
        const double angle = float(positions_[row]) * frequencies[i];
        angles[row][i] = float(std::cos(angle)) * magnitude;
        angles[row][i + pairs] = float(std::sin(angle)) * magnitude;
      }
    });
  });
}

void Program::rotate(TensorId x, TensorId angles, int head_dim, TensorId out) {
  require_alike(out, x);
  require_shape(angles, rows(angles).width, tensors_[x].per_output);
  require(out != x, "rotation cannot be done in place");
  require(head_dim >= rows(angles).width && rows(x).width % head_dim == 0,
          "angles do not fit the heads");
  record(out,
         [=, this] { kernels_.rotate(workspace_, rows(x), rows(angles), head_dim, rows(out)); });
}

void Program::store_kv(TensorId keys, TensorId values, const KvLayer& cache) {
  require_shape(keys, cache.heads * cache.head_dim, false);
  require_alike(values, keys);
  blocks_ = std::min(blocks_, cache.blocks);
  record(keys,
         [=, this] { kernels_.store_kv(workspace_, rows(keys), rows(values), spans_, cache); });
}

void Program::attend(TensorId queries, const KvLayer& cache, float scale, TensorId out) {
  require_shape(queries, rows(queries).width, false);
  require_alike(out, queries);
  require(rows(queries).width % (cache.heads * cache.head_dim) == 0,
          "query heads must be a multiple of the KV heads");
  blocks_ = std::min(blocks_, cache.blocks);
  record(out, [=, this] {
    kernels_.attend(workspace_, rows(queries), spans_, cache, scale, rows(out));
  });
}

void Program::select_outputs(TensorId x, TensorId out) {
  require_shape(x, rows(x).width, false);
  require_shape(out, rows(x).width, true);
  record(out, [=, this] {
    const Rows from = rows(x), to = rows(out);
    for (int row = 0; row < to.count; ++row)
      std::copy_n(from[output_rows_[row]], to.width, to[row]);
  });
}

void Program::load_step(const std::vector<Chunk>& chunks) {
  tokens_.clear();
  positions_.clear();
  output_rows_.clear();
  spans_.clear();
  const auto all_below = [](const std::vector<int>& indexes, int end) {
    return std::ranges::all_of(indexes, [&](int index) { return index >= 0 && index < end; });
  };
  for (const Chunk& chunk : chunks) {
    require(!chunk.tokens.empty(), "a chunk has no tokens");
    require(tokens_.size() + chunk.tokens.size() <= size_t(max_tokens_),
            "too many tokens in a step");
    const int count = int(chunk.tokens.size()), first_row = int(tokens_.size());
    require(chunk.outputs >= 0 && chunk.outputs <= count, "more outputs than tokens");
    require(chunk.first_position >= 0 && chunk.first_position < 1 << 30 &&
                size_t(chunk.first_position) + count <= chunk.blocks.size() * kBlockTokens,
            "the block table does not cover the chunk");
    require(all_below(chunk.tokens, vocabulary_), "token id out of range");
    require(all_below(chunk.blocks, blocks_), "block out of range");

    spans_.push_back({first_row, count, chunk.first_position, chunk.blocks.data()});
    tokens_.insert(tokens_.end(), chunk.tokens.begin(), chunk.tokens.end());
    for (int i = 0; i < count; ++i) positions_.push_back(chunk.first_position + i);
    for (int i = count - chunk.outputs; i < count; ++i) output_rows_.push_back(first_row + i);
  }
}

void Program::run(const std::vector<Chunk>& chunks) {
  const std::scoped_lock lock(device_.mutex);
  load_step(chunks);
  for (const auto& [out, operation] : operations_) {
    if (interrupted_) throw std::runtime_error("the step was interrupted");
    if (rows(out).count > 0) operation();
  }
}

}  // namespace tokenmill
