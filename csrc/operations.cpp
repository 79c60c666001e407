// Implements the operations of a program. Each checks its shapes once, as it is recorded.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace tokenmill {
namespace {

void pad(std::vector<float>& values) { values.resize(round_up(int(values.size()), kGroup)); }

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

// Cuts `count` rows of `width` from the front of a tensor's memory.
Rows carve(float*& scratch, int count, int width) {
  const Rows rows{scratch, count, width, round_up(width, kGroup)};
  scratch = rows[count];
  return rows;
}

}  // namespace

void Program::require_weights(Weights& weights, int outputs, int inputs) const {
  require(weights.matrix.outputs == outputs && weights.matrix.inputs == inputs,
          "matrix shapes do not match");
  require(weights.bias.empty() || int(weights.bias.size()) == outputs, "bias has the wrong length");
  pad(weights.bias);
}

void Program::embed(const Matrix& table, Index index, TensorId out) {
  require_shape(out, table.inputs, false);
  const auto [bound, numbers] = index == Index::token ? std::pair(&vocabulary_, &tokens_)
                                : index == Index::position
                                    ? std::pair(&context_, &positions_)
                                    : std::pair(&num_token_types_, &token_types_);
  *bound = std::min(*bound, table.outputs);
  record(out, [=, this, numbers = numbers] {
    kernels_.embed(workspace_, table, numbers->data(), rows(out));
  });
}

void Program::embed_part(const Matrix& table, int first, TensorId out) {
  require_shape(out, table.inputs, false);
  require(first >= 0, "the first row is out of range");
  record(out, [=, this] {
    std::vector<int> indexes = tokens_;
    for (int& token : indexes) token = std::clamp(token - first, 0, table.outputs - 1);
    const Rows to = rows(out);
    kernels_.embed(workspace_, table, indexes.data(), to);
    for (int row = 0; row < to.count; ++row) {
      if (indexes[row] != tokens_[row] - first) std::fill_n(to[row], to.width, 0.f);
    }
  });
}

size_t Program::adapt_embedding(TensorId x, int vocab_size) {
  require_shape(x, rows(x).width, false);
  vocabulary_ = std::min(vocabulary_, vocab_size);
  const size_t site = sites_.size();
  sites_.push_back({rows(x).width, vocab_size, true});
  record(x,
         [=, this] { adapted_.apply_to_embeddings(kernels_, workspace_, site, tokens_, rows(x)); });
  return site;
}

void Program::exchange(TensorId x, std::function<void(Rows, Rows)> fill, TensorId out) {
  require_shape(out, rows(out).width, tensors_.at(x).per_output);
  record(out, [=, this] { fill(rows(x), rows(out)); });
}

void Program::receive(TensorId out) {
  require(segments_.back().received_width == 0, "a segment receives one tensor");
  require_shape(out, segments_.back().received_width = rows(out).width, false);
  record(out, [=, this] {
    const Rows to = rows(out);
    for (size_t row = 0; row < size_t(to.count); ++row) {
      std::copy_n(&received_[row * to.width], to.width, to[int(row)]);
    }
  });
}

void Program::add_image_embeddings(TensorId x, int part, int parts, TensorId out) {
  const size_t width = rows(x).width;
  require_shape(x, width, false);
  require_alike(out, x);
  require(part >= 0 && part < parts && (!feature_width_ || feature_width_ == parts * width),
          "the features' parts do not fit");
  feature_width_ = parts * width;
  record(out, [=, this] {
    const Rows from = rows(x), to = rows(out);
    std::copy(from[0], from[from.count], to[0]);
    for (const auto& [first_row, features] : image_embeddings_) {
      for (size_t row = 0; row < features.size() / feature_width_; ++row) {
        const float* source = &features[row * feature_width_ + part * width];
        float* target = to[first_row + int(row)];
        for (size_t i = 0; i < width; ++i) target[i] = part ? target[i] + source[i] : source[i];
      }
    }
  });
}

size_t Program::linear(TensorId x, std::vector<LinearTarget> targets) {
  require(!targets.empty(), "a product needs a matrix");
  const size_t first_site = sites_.size(), index = products_.size();
  size_t bytes = 0;
  for (auto& [weights, out] : targets) {
    bytes += weights.matrix.bytes();
    require_shape(out, rows(out).width, tensors_.at(x).per_output);
    require_weights(weights, rows(out).width, rows(x).width);
    sites_.push_back({weights.matrix.outputs, weights.matrix.inputs, false});
  }
  products_.emplace_back(targets[0].weights.matrix.data, bytes);
  record(x, [=, this, projections = std::vector<Projection>()]() mutable {
    projections.clear();
    for (const auto& [weights, out] : targets) {
      const Rows to = rows(out);
      const int width = tensors_[out].computed_width;
      projections.push_back(weights.on(rows(x), to));
      projections.back().matrix.outputs = width;
      for (int row = 0; width < to.width && row < to.count; ++row) {
        std::fill(to[row] + width, to[row] + to.width, -INFINITY);
      }
    }
    workspace_.pool.expect(products_[(index + 1) % products_.size()]);
    kernels_.linear(workspace_, projections);
    AdaptedRows& adapted = tensors_[x].per_output ? adapted_outputs_ : adapted_;
    adapted.apply(kernels_, workspace_, first_site, projections);
  });
  return first_site;
}

void Program::linear_by_head(TensorId x, std::vector<Matrix> matrices, TensorId scratch,
                             TensorId out) {
  const int heads = int(matrices.size());
  require(heads && rows(x).width % heads == 0 && rows(out).width % heads == 0,
          "the heads do not fit the tensors");
  const int inputs = rows(x).width / heads, outputs = rows(out).width / heads;
  for (const Matrix& matrix : matrices) {
    require(matrix.outputs == outputs && matrix.inputs == inputs, "matrix shapes do not match");
  }
  require_shape(out, heads * outputs, tensors_[x].per_output);
  require_shape(scratch, int64_t(heads) * round_up(outputs, kGroup), tensors_[x].per_output);
  record(out, [=, this] {
    // A product is written in whole panels, which would run into the next head's.
    const Rows from = rows(x), to = rows(out);
    float* free = rows(scratch).data;
    std::vector<Projection> projections;
    for (int head = 0; head < heads; ++head) {
      const Rows head_rows{from.data + head * inputs, from.count, inputs, from.stride};
      projections.push_back({matrices[head], nullptr, head_rows, carve(free, from.count, outputs)});
    }
    kernels_.linear(workspace_, projections);
    workspace_.pool.run(to.count, [&](int row) {
      for (int head = 0; head < heads; ++head) {
        std::copy_n(projections[head].out[row], outputs, to[row] + head * outputs);
      }
    });
  });
}

void Program::experts(TensorId x, TensorId scores, std::vector<Expert> experts, Routing routing,
                      Activation activation, TensorId scratch, TensorId out) {
  const int count = int(experts.size()), width = rows(x).width, top_k = routing.top_k;
  require_alike(out, x);
  require_shape(scores, count, tensors_[x].per_output);
  require(routing.choice_bias.size() == experts.size() && routing.scales.size() == experts.size(),
          "routing has the wrong length");
  require(routing.top_groups > 0 && routing.top_groups <= routing.groups &&
              count % routing.groups == 0 && routing.group_top_k > 0 &&
              routing.group_top_k <= count / routing.groups && top_k > 0 &&
              top_k <= count / routing.groups * routing.top_groups,
          "the groups do not fit the experts");
  const int inner = experts[0].gate.matrix.outputs;
  for (auto& [gate, up, down] : experts) {
    require_weights(gate, inner, width);
    require_weights(up, inner, width);
    require_weights(down, width, inner);
  }
  require_shape(scratch, int64_t(top_k) * (2 * round_up(inner, kGroup) + round_up(width, kGroup)),
                tensors_[x].per_output);
  require(int64_t(max_tokens_) * top_k <= INT32_MAX, "too many experts fit in a step");
  record(out, [=, this, mixture = Mixture(std::move(experts), routing, activation)]() mutable {
    const int slots = rows(x).count * top_k;
    float* free = rows(scratch).data;
    const Mixture::Buffers parts{carve(free, slots, inner), carve(free, slots, inner),
                                 carve(free, slots, width)};
    mixture.run(kernels_, workspace_, rows(x), rows(scores), parts, rows(out));
  });
}

void Program::normalize(TensorId x, int width, Floats weight, Floats bias, float epsilon,
                        bool centered, TensorId out) {
  const int period = int(weight.size());
  require_alike(out, x);
  require(width > 0 && period && period % width == 0 && rows(x).width % period == 0 &&
              (bias.empty() || bias.size() == weight.size()),
          "norm weight has the wrong length");
  weight.resize(period + kGroup);
  if (!bias.empty()) bias.resize(weight.size());
  record(out, [=, this] {
    const Norm norm{width, period, epsilon, centered, weight.data(), data_or_null(bias)};
    kernels_.normalize(workspace_, rows(x), norm, rows(out));
  });
}

void Program::add(TensorId a, TensorId b, float b_scale, TensorId out) {
  require_alike(b, a);
  require_alike(out, a);
  record(out, [=, this] { kernels_.add(workspace_, rows(a), rows(b), b_scale, rows(out)); });
}

void Program::activate(TensorId x, Activation activation, std::optional<TensorId> times,
                       TensorId out) {
  require_alike(out, times.value_or(x));
  require_shape(x, rows(x).width == 1 ? 1 : rows(out).width, tensors_[out].per_output);
  record(out, [=, this] {
    const Rows factors = rows(times.value_or(x));
    kernels_.activate(workspace_, rows(x), activation, times ? &factors : nullptr, rows(out));
  });
}

void Program::columns(TensorId x, int first, TensorId out) {
  require_shape(out, rows(out).width, tensors_.at(x).per_output);
  require(first >= 0 && first <= rows(x).width - rows(out).width, "the columns do not fit");
  record(out, [=, this] {
    const Rows from = rows(x), to = rows(out);
    for (int row = 0; row < to.count; ++row) std::copy_n(from[row] + first, to.width, to[row]);
  });
}

void Program::join_heads(TensorId a, TensorId b, int heads, TensorId out) {
  require(heads > 0 && rows(a).width % heads == 0 && rows(b).width % heads == 0,
          "the heads do not fit the tensors");
  require_shape(b, rows(b).width, tensors_[a].per_output);
  require_shape(out, rows(a).width + rows(b).width, tensors_[a].per_output);
  record(out, [=, this] {
    const Rows parts[] = {rows(a), rows(b)}, joined = rows(out);
    workspace_.pool.run(joined.count, [&](int row) {
      float* to = joined[row];
      for (int head = 0; head < heads; ++head) {
        for (const Rows& part : parts) {
          to = std::copy_n(part[row] + head * (part.width / heads), part.width / heads, to);
        }
      }
    });
  });
}

void Program::rotary_angles(Floats frequencies, std::vector<int> axes, float magnitude,
                            float growth, int period, TensorId out) {
  const int pairs = int(frequencies.size());
  require_shape(out, 2 * pairs, false);
  require((axes.empty() || int(axes.size()) == pairs) &&
              std::ranges::all_of(axes, [](int axis) { return axis >= 0 && axis < 3; }),
          "the axes do not fit the pairs");
  require(period > 0, "the period must be positive");
  record(out, [=, this] {
    const Rows angles = rows(out);
    workspace_.pool.run(angles.count, [&](int row) {
      const float gain = magnitude * (1 + growth * std::log1p(float(positions_[row] / period)));
      for (int i = 0; i < pairs; ++i) {
        const int position =
            axes.empty() ? positions_[row] : coordinates_[3 * size_t(row) + axes[i]];
        // Rounded to f32 first, as it was when the model was trained.
        const double angle = float(position) * frequencies[i];
        angles[row][i] = float(std::cos(angle)) * gain;
        angles[row][i + pairs] = float(std::sin(angle)) * gain;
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

void Program::use_cache(const KvLayer& cache) {
  blocks_ = std::min(blocks_, cache.blocks);
  windows_.resize(std::max<size_t>(windows_.size(), cache.table + 1));
  windows_[cache.table] = std::max(windows_[cache.table], cache.window ? cache.window : INT32_MAX);
}

void Program::store_kv(TensorId keys, TensorId values, const KvLayer& cache) {
  require_shape(keys, cache.heads * cache.head_dim, false);
  require_alike(values, keys);
  use_cache(cache);
  record(keys,
         [=, this] { kernels_.store_kv(workspace_, rows(keys), rows(values), spans_, cache); });
}

void Program::attend(TensorId queries, const KvLayer& cache, float scale, float cap, Floats sinks,
                     TensorId out) {
  require(rows(queries).width % (cache.heads * cache.head_dim) == 0,
          "query heads must be a multiple of the KV heads");
  const int heads = rows(queries).width / cache.head_dim;
  const bool per_output = tensors_[queries].per_output;
  require_shape(out, heads * cache.value_dim(), per_output);
  require(sinks.empty() || int(sinks.size()) == heads, "sinks have the wrong length");
  use_cache(cache);
  record(out, [=, this] {
    kernels_.attend(workspace_, rows(queries), per_output ? output_spans_ : spans_, cache,
                    {scale, cap, data_or_null(sinks)}, rows(out));
  });
}

void Program::delta_rule(TensorId qkv, TensorId dt, TensorId beta, const StateLayer& layer,
                         Floats convolution, Floats decay_rate, Floats dt_bias, TensorId scratch,
                         TensorId out) {
  const int channels = layer.channels(), stride = round_up(channels, kGroup);
  require_shape(qkv, channels, false);
  require_alike(scratch, qkv);
  require_shape(dt, layer.value_heads, false);
  require_alike(beta, dt);
  require_shape(out, layer.value_heads * layer.value_dim, false);
  require(convolution.size() == size_t(channels) * layer.taps &&
              int(decay_rate.size()) == layer.value_heads && dt_bias.size() == decay_rate.size(),
          "the recurrence's weights have the wrong length");
  Floats by_tap(size_t(stride) * layer.taps);
  for (size_t i = 0; i < convolution.size(); ++i) {
    by_tap[i % layer.taps * stride + i / layer.taps] = convolution[i];
  }
  require(layer.slots > 0, "the layer has no pool");
  slots_ = slots_ ? std::min(slots_, layer.slots) : layer.slots;
  record(out, [=, this]() mutable {
    const DeltaWeights weights{
        {by_tap.data(), layer.taps, channels, stride}, decay_rate.data(), dt_bias.data()};
    kernels_.delta_rule(workspace_, rows(qkv), rows(dt), rows(beta), spans_, layer, weights,
                        rows(scratch), rows(out));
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

}  // namespace tokenmill
