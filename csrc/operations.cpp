// Implements the operations of a program. Each checks its shapes once, as it is recorded.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace tokenmill {
namespace {

void pad(std::vector<float>& values) { values.resize(round_up(int(values.size()), kGroup)); }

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
  require_shape(out, rows(out).width, false);
  const size_t first = segments_.back().received_width;
  segments_.back().received_width += rows(out).width;
  record(out, [=, this] {
    const Rows to = rows(out);
    const size_t stride = received_.size() / to.count;
    for (int row = 0; row < to.count; ++row) {
      std::copy_n(&received_[row * stride + first], to.width, to[row]);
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
  const int inner = experts[0].up.matrix.outputs;
  for (auto& [gate, up, down] : experts) {
    require(gate.has_value() == experts[0].gate.has_value(), "only some experts have a gate");
    if (gate) require_weights(*gate, inner, width);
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
  require_shape(x, rows(x).width, tensors_[out].per_output);
  require(rows(out).width % rows(x).width == 0, "the gates do not fit the heads");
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

void Program::mix_streams(TensorId x, TensorId gates, TensorId out) {
  require_alike(gates, x);
  require_shape(out, rows(out).width, tensors_[x].per_output);
  require(rows(x).width % rows(out).width == 0, "the streams do not fit the tensors");
  record(out, [=, this] { kernels_.mix_streams(workspace_, rows(x), rows(gates), rows(out)); });
}

void Program::add_to_streams(TensorId x, TensorId addend, TensorId weights, TensorId out) {
  require_alike(out, x);
  require_shape(x, int64_t(rows(addend).width) * rows(weights).width, tensors_[addend].per_output);
  require_shape(weights, rows(weights).width, tensors_[x].per_output);
  record(out, [=, this] {
    kernels_.add_to_streams(workspace_, rows(x), rows(addend), rows(weights), rows(out));
  });
}

void Program::dot_by_head(TensorId a, TensorId b, TensorId out) {
  require_alike(b, a);
  require_shape(out, rows(out).width, tensors_[a].per_output);
  require(rows(a).width % rows(out).width == 0, "the heads do not fit the tensors");
  record(out, [=, this] { kernels_.dot_by_head(workspace_, rows(a), rows(b), rows(out)); });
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
