// Implements the operations of a program that use a KV cache or a recurrent state.
#include <algorithm>

#include "program.h"

namespace tokenmill {

void Program::use_cache(const KvLayer& cache) {
  blocks_ = std::min(blocks_, cache.blocks);
  windows_.resize(std::max<size_t>(windows_.size(), cache.table + 1));
  windows_[cache.table] = std::max(windows_[cache.table], cache.window ? cache.window : INT32_MAX);
}

void Program::use_state(const StateLayer& state, size_t floats) {
  require(state.slots > 0 && state.floats >= floats, "the layer's state does not fit its pool");
  slots_ = slots_ ? std::min(slots_, state.slots) : state.slots;
}

void Program::store_kv(TensorId keys, TensorId values, const KvLayer& cache) {
  require_shape(keys, cache.heads * cache.head_dim, false);
  require_alike(values, keys);
  use_cache(cache);
  record(keys, [=, this] {
    if (cache.compress_ratio) return kernels_.store_index(rows(keys), spans_, cache);
    kernels_.store_kv(workspace_, rows(keys), rows(values), spans_, cache);
  });
}

int Program::count_query_heads(TensorId queries, const KvLayer& cache, TensorId out) const {
  require(!cache.compress_ratio && rows(queries).width % (cache.heads * cache.head_dim) == 0,
          "query heads must be a multiple of the KV heads");
  const int heads = rows(queries).width / cache.head_dim;
  require_shape(out, heads * cache.value_dim(), tensors_[queries].per_output);
  return heads;
}

void Program::attend(TensorId queries, const KvLayer& cache, float scale, float cap, Floats sinks,
                     TensorId out) {
  const size_t heads = count_query_heads(queries, cache, out);
  require(sinks.empty() || sinks.size() == heads, "sinks have the wrong length");
  use_cache(cache);
  record(out, [=, this] {
    kernels_.attend(workspace_, rows(queries), tensors_[out].per_output ? output_spans_ : spans_,
                    cache, {scale, cap, data_or_null(sinks)}, rows(out));
  });
}

void Program::attend_sparse(TensorId queries, const KvLayer& cache, float scale,
                            TensorId index_queries, const KvLayer& index, int top_k, TensorId out) {
  count_query_heads(queries, cache, out);
  require_shape(queries, rows(queries).width, false);
  require_shape(index_queries, rows(index_queries).width, false);
  require(index.compress_ratio && rows(index_queries).width % index.head_dim == 0 && top_k > 0 &&
              top_k <= 1 << 24,
          "the indexer does not fit its queries");
  require(!cache.window && !cache.latent_dim && !index.window,
          "sparse attention needs a plain cache");
  use_cache(cache);
  use_cache(index);
  record(out, [=, this] {
    // Until it has more complete groups than it may select, a token sees them all.
    const int ratio = index.compress_ratio, first_sparse = (top_k + 1) * ratio - 1;
    std::vector<Span> spans, sparse_tokens;
    for (Span span : spans_) {
      const int dense = std::clamp(first_sparse - span.first_position, 0, span.count);
      for (int i = dense; i < span.count; ++i) {
        const int row = span.first_row + i, position = span.first_position + i;
        sparse_tokens.push_back({row, 1, position, span.tables, -1, {}});
      }
      span.count = dense;
      if (dense > 0) spans.push_back(span);
    }
    std::vector<int> selected(sparse_tokens.size() * (top_k + 1));
    kernels_.select_groups(workspace_, rows(index_queries), sparse_tokens, index, top_k,
                           selected.data());
    for (size_t i = 0; i < sparse_tokens.size(); ++i) {
      Span& span = spans.emplace_back(sparse_tokens[i]);
      // Its position now counts only the selected groups and the incomplete one.
      span.first_position = top_k * ratio + (span.first_position + 1) % ratio - 1;
      span.groups = &selected[i * (top_k + 1)];
      span.group_size = ratio;
    }
    kernels_.attend(workspace_, rows(queries), spans, cache, {scale, 0, nullptr}, rows(out));
  });
}

void Program::convolve(TensorId x, const StateLayer& state, Floats weights, Floats bias,
                       int dilation, bool applies_silu, TensorId out) {
  const int channels = rows(x).width, stride = rows(x).stride;
  const size_t taps = weights.size() / channels;
  require_shape(x, channels, false);
  require_alike(out, x);
  require(out != x, "a convolution cannot be done in place");
  require(taps && weights.size() % channels == 0 && (bias.empty() || int(bias.size()) == channels),
          "the convolution's weights have the wrong length");
  require(dilation > 0 && (taps - 1) * dilation <= kMaxHistory,
          "the convolution reaches too far back");
  use_state(state, (taps - 1) * dilation * stride);
  Floats by_tap(stride * taps);
  for (size_t i = 0; i < weights.size(); ++i) by_tap[i % taps * stride + i / taps] = weights[i];
  bias.resize(stride);
  record(out, [=, this]() mutable {
    const Convolution convolution{
        {by_tap.data(), int(taps), channels, stride}, bias.data(), dilation, applies_silu};
    kernels_.convolve(workspace_, rows(x), spans_, state, convolution, rows(out));
  });
}

void Program::recur(TensorId qkv, TensorId dt, std::optional<TensorId> beta,
                    const StateLayer& state, const RecurrentHeads& heads, Floats decay_rate,
                    Floats dt_bias, Floats skip, std::pair<float, float> dt_limit, TensorId out) {
  const size_t count = heads.value_heads;
  require_shape(qkv, heads.channels(), false);
  require_shape(dt, count, false);
  require_alike(beta.value_or(dt), dt);
  require_shape(out, count * heads.value_dim, false);
  require(
      decay_rate.size() == count && dt_bias.size() == count && skip.size() == (beta ? 0 : count),
      "the recurrence's weights have the wrong length");
  use_state(state, heads.state_floats());
  record(out, [=, this] {
    const Recurrence recurrence{heads,       decay_rate.data(), dt_bias.data(),
                                skip.data(), dt_limit.first,    dt_limit.second};
    const Rows strengths = rows(beta.value_or(dt));
    kernels_.recur(workspace_, rows(qkv), rows(dt), beta ? &strengths : nullptr, spans_, state,
                   recurrence, rows(out));
  });
}

}  // namespace tokenmill
