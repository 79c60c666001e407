#include "program.h"

#include <sys/mman.h>

#include <algorithm>

namespace tokenmill {
namespace {

constexpr int kMaxWidth = 1 << 24;

// Pages come from the system as they are touched, so rows that no step uses cost nothing.
std::shared_ptr<float> reserve_floats(size_t count) {
  const size_t bytes = (count + kGroup) * sizeof(float);  // kernels read a little past a row
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<float*>(pages), [bytes](float* data) { munmap(data, bytes); }};
}

bool all_below(std::span<const int> indexes, int end) {
  return std::ranges::all_of(indexes, [&](int index) { return index >= 0 && index < end; });
}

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

void Program::limit_columns(TensorId id, int count) {
  Tensor& tensor = tensors_.at(id);
  require(count > 0 && count <= tensor.width, "the tensor has no such column");
  tensor.computed_width = std::min(round_up(count, kPanel), tensor.width);
}

void Program::require_shape(TensorId id, int64_t width, bool per_output) const {
  const Tensor& tensor = tensors_.at(id);
  require(tensor.width == width && tensor.per_output == per_output, "tensor shapes do not match");
}

void Program::require_alike(TensorId id, TensorId other) const {
  require_shape(id, tensors_.at(other).width, tensors_.at(other).per_output);
}

void Program::record(TensorId out, std::function<void()> operation) {
  segments_.back().operations.emplace_back(out, std::move(operation));
}

void Program::check_tables(const Chunk& chunk) const {
  const size_t end =
      std::max<size_t>(chunk.first_position + chunk.tokens.size(), chunk.visible_end);
  require(chunk.tables.size() >= windows_.size(), "a block table is missing");
  for (size_t index = 0; index < windows_.size(); ++index) {
    const std::vector<int>& table = chunk.tables[index];
    require(end <= table.size() * kBlockTokens, "the block table does not cover the chunk");
    const int first = std::max(chunk.first_position + 1 - windows_[index], 0) / kBlockTokens;
    require(all_below(std::span(table).subspan(first), blocks_), "block out of range");
  }
}

void Program::check_states(const Chunk& chunk) const {
  int earliest = chunk.first_position;
  for (const auto [position, slot] : chunk.states) {
    require(slot >= 0 && slot < slots_, "state slot out of range");
    require(position >= std::max(earliest, 1), "the states are not in order");
    earliest = position + 1;
  }
  if (slots_ == 0) return;
  require(earliest == chunk.first_position + int(chunk.tokens.size()) + 1 &&
              (chunk.first_position == 0 || chunk.states[0].position == chunk.first_position),
          "the states do not cover the chunk");
}

void Program::load_images(const Chunk& chunk, int first_row) {
  const size_t count = chunk.tokens.size();
  const auto& [embeddings, coordinates] = chunk.images;
  require(coordinates.empty() || coordinates.size() == 3 * count, "the coordinates do not fit");
  coordinates_.insert(coordinates_.end(), coordinates.begin(), coordinates.end());
  for (size_t i = 0; coordinates.empty() && i < count; ++i) {
    coordinates_.insert(coordinates_.end(), 3, chunk.first_position + int(i));
  }
  for (const auto& [row, features] : embeddings) {
    require(feature_width_ && features.size() % feature_width_ == 0 && row >= 0 &&
                row + features.size() / feature_width_ <= count,
            "the features do not fit");
    image_embeddings_.push_back({first_row + row, features});
  }
}

void Program::load_step(const std::vector<Chunk>& chunks) {
  tokens_.clear();
  positions_.clear();
  token_types_.clear();
  coordinates_.clear();
  image_embeddings_.clear();
  output_rows_.clear();
  spans_.clear();
  output_spans_.clear();
  adapted_.clear();
  adapted_outputs_.clear();
  for (const Chunk& chunk : chunks) {
    require(!chunk.tokens.empty(), "a chunk has no tokens");
    require(tokens_.size() + chunk.tokens.size() <= size_t(max_tokens_),
            "too many tokens in a step");
    const int count = int(chunk.tokens.size()), first_row = int(tokens_.size());
    require(chunk.outputs >= 0 && chunk.outputs <= count, "more outputs than tokens");
    require(chunk.first_position >= 0 && chunk.first_position <= context_ - count &&
                chunk.visible_end >= 0,
            "position out of range");
    require(all_below(chunk.tokens, vocabulary_), "token id out of range");
    require(all_below({&chunk.token_type, 1}, num_token_types_), "token type out of range");
    check_tables(chunk);
    check_states(chunk);
    load_images(chunk, first_row);
    if (const Adapter* adapter = chunk.adapter) {
      require(adapter->program == this && adapter->sites.size() == sites_.size(),
              "the adapter belongs to another program");
      adapted_.add(*adapter, first_row, count);
      adapted_outputs_.add(*adapter, int(output_rows_.size()), chunk.outputs);
    }

    const bool resumes = slots_ && chunk.first_position;
    spans_.push_back({first_row, count, chunk.first_position, chunk.tables.data(),
                      resumes ? chunk.states[0].slot : -1, std::span(chunk.states).subspan(resumes),
                      chunk.visible_end});
    output_spans_.push_back({int(output_rows_.size()),
                             chunk.outputs,
                             chunk.first_position + count - chunk.outputs,
                             chunk.tables.data(),
                             -1,
                             {},
                             chunk.visible_end});
    tokens_.insert(tokens_.end(), chunk.tokens.begin(), chunk.tokens.end());
    for (int i = 0; i < count; ++i) positions_.push_back(chunk.first_position + i);
    token_types_.insert(token_types_.end(), count, chunk.token_type);
    for (int i = count - chunk.outputs; i < count; ++i) output_rows_.push_back(first_row + i);
  }
}

void Program::adapt(Adapter& adapter, size_t site, const LowRank& update, size_t words) const {
  const Site& layer = sites_.at(site);
  const Matrix& lora_a = update.lora_a;
  const int inputs = layer.is_embedding ? lora_a.outputs : lora_a.inputs;
  const size_t rank = layer.is_embedding ? lora_a.inputs : lora_a.outputs;
  const size_t lines = update.lora_b.is_narrow ? rank / 2 : rank;
  require(adapter.program == this && inputs == layer.inputs && rank % 2 == 0 &&
              int(rank) == update.lora_b.rank && words == lines * round_up(layer.outputs, kGroup),
          "the update does not fit its layer");
  adapter.sites.resize(sites_.size());
  adapter.sites[site] = update;
}

void Program::rescale(Adapter& adapter, size_t site, std::vector<float> gains,
                      std::vector<float> shifts) const {
  require(adapter.program == this && adapter.sites.at(site).has_value(), "the layer has no update");
  const size_t outputs = sites_.at(site).outputs;
  require(gains.size() == outputs && shifts.size() == outputs, "the gains do not fit their layer");
  adapter.sites[site]->gains = std::move(gains);
  adapter.sites[site]->shifts = std::move(shifts);
}

void Program::run(const std::vector<Chunk>& chunks, std::span<const float> received,
                  size_t segment) {
  const auto& [operations, received_width] = segments_.at(segment);
  const std::scoped_lock lock(device_.mutex);
  load_step(chunks);
  require(received.size() == tokens_.size() * received_width, "the received rows do not fit");
  received_ = received;
  for (const auto& [out, operation] : operations) {
    if (interrupted_) throw std::runtime_error("the step was interrupted");
    if (rows(out).count > 0) operation();
  }
}

}  // namespace tokenmill
