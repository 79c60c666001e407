// Computes Gated DeltaNet: a short convolution, and then a recurrence. Prefill and decoding take
// the same steps, a token at a time, so a state does not depend on how its tokens were chunked.
#pragma once

#include <cmath>

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kChannelRun = 512;
constexpr int kStripVectors = kStrip / kLanes;

// Says what one token does to one value head.
struct Gates {
  float decay, beta;
  float overlap;  // its query times its key
};

void convolve(Rows qkv, const Span& span, const StateLayer& layer, Rows weights, int first,
              Rows out) {
  const int past = layer.taps - 1, stride = round_up(qkv.width, kGroup);
  const int count = min(kChannelRun, stride - first);
  float history[kMaxTaps - 1][kChannelRun];  // a copy, since its slot may be written next
  for (int i = 0; i < past; ++i) {
    if (span.source < 0) {
      std::memset(history[i], 0, count * sizeof(float));
    } else {
      std::memcpy(history[i], layer.history(span.source) + i * stride + first, count * 4);
    }
  }
  const auto input = [&](int token) {
    return token < 0 ? history[past + token] : qkv[span.first_row + token] + first;
  };
  for (int token = 0; token < span.count; ++token) {
    const float* taps[kMaxTaps];
    for (int tap = 0; tap <= past; ++tap) taps[tap] = input(token - past + tap);
    for (int c = 0; c < count; c += kLanes) {
      F32 sum{};
      for (int tap = 0; tap <= past; ++tap) {
        sum = multiply_add(load<F32>(taps[tap] + c), load<F32>(weights[tap] + first + c), sum);
      }
      store(out[span.first_row + token] + first + c, silu(sum));
    }
  }
  for (const StateMark& save : span.saves) {
    for (int i = 0; i < past; ++i) {
      std::memcpy(layer.history(save.slot) + i * stride + first,
                  input(save.position - span.first_position - past + i), count * sizeof(float));
    }
  }
}

INLINE int key_head_of(const StateLayer& layer, int head) {
  return layer.tiled ? head % layer.key_heads : head / (layer.value_heads / layer.key_heads);
}

// Normalizes a token's queries and keys, and computes its gates.
void prepare_token(float* mixed, const float* dt, const float* beta, const StateLayer& layer,
                   const DeltaWeights& weights, Gates* gates) {
  const int dim = layer.key_dim;
  for (int head = 0; head < 2 * layer.key_heads; ++head) {
    float* x = mixed + head * dim;
    const float length = head < layer.key_heads ? 1 / std::sqrt(float(dim)) : 1;
    const float scale = length / std::sqrt(dot(x, x, dim) + 1e-6f);
    for (int i = 0; i < dim; ++i) x[i] *= scale;
  }
  for (int head = 0; head < layer.value_heads; ++head) {
    const float time = dt[head] + weights.dt_bias[head];
    const float softplus = time > 20 ? time : std::log1p(std::exp(time));
    const float* query = mixed + key_head_of(layer, head) * dim;
    gates[head] = {exp(splat(-weights.decay_rate[head] * softplus))[0],
                   1 / (1 + std::exp(-beta[head])), dot(query, query + layer.key_heads * dim, dim)};
  }
}

// Applies one token to one strip of a head's state, whose columns do not affect each other.
INLINE void recur(const float* query, const float* key, int key_dim, const float* value,
                  int columns, Gates gates, const float* from, float* to, float* out) {
  F32 recalled[kStripVectors] = {}, read[kStripVectors] = {}, correction[kStripVectors];
  for (int i = 0; i < key_dim; ++i) {
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const F32 state = load<F32>(from + i * kStrip + v * kLanes);
      recalled[v] = multiply_add(state, splat(key[i]), recalled[v]);
      read[v] = multiply_add(state, splat(query[i]), read[v]);
    }
  }
  UNROLL for (int v = 0; v < kStripVectors; ++v) {
    const F32 wanted = first_lanes(load<F32>(value + v * kLanes), columns - v * kLanes, 0);
    correction[v] = (wanted - recalled[v] * gates.decay) * gates.beta;
    store_first(out + v * kLanes, read[v] * gates.decay + correction[v] * gates.overlap,
                columns - v * kLanes);
  }
  for (int i = 0; i < key_dim; ++i) {
    const F32 share = splat(key[i]);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const F32 faded = load<F32>(from + i * kStrip + v * kLanes) * gates.decay;
      store(to + i * kStrip + v * kLanes, multiply_add(correction[v], share, faded));
    }
  }
}

void run_strip(Rows mixed, const Gates* gates, const Span& span, const StateLayer& layer, int strip,
               Rows out) {
  const int head = strip / layer.strips(), first = strip % layer.strips() * kStrip;
  const int query = key_head_of(layer, head) * layer.key_dim;
  const int keys = layer.key_heads * layer.key_dim, column = head * layer.value_dim + first;
  float* from = layer.strip(span.source < 0 ? span.saves[0].slot : span.source, strip);
  if (span.source < 0) std::memset(from, 0, layer.strip_floats() * sizeof(float));
  int row = span.first_row;
  for (const StateMark& save : span.saves) {
    float* to = layer.strip(save.slot, strip);
    for (; row < span.first_row + save.position - span.first_position; ++row, from = to) {
      const float* x = mixed[row];
      recur(x + query, x + keys + query, layer.key_dim, x + 2 * keys + column,
            layer.value_dim - first, gates[size_t(row) * layer.value_heads + head], from, to,
            out[row] + column);
    }
  }
}

void delta_rule(Workspace& workspace, Rows qkv, Rows dt, Rows beta, std::span<const Span> spans,
                const StateLayer& layer, const DeltaWeights& weights, Rows mixed, Rows out) {
  const int runs = ceil_div(qkv.width, kChannelRun), strips = layer.value_heads * layer.strips();
  workspace.pool.run(int(spans.size()) * runs, [&](int task) {
    convolve(qkv, spans[task / runs], layer, weights.convolution, task % runs * kChannelRun, mixed);
  });
  auto* gates =
      static_cast<Gates*>(workspace.scratch(sizeof(Gates) * qkv.count * layer.value_heads));
  for_rows(workspace, qkv.count, qkv.width, [&](int row) {
    prepare_token(mixed[row], dt[row], beta[row], layer, weights,
                  gates + size_t(row) * layer.value_heads);
  });
  workspace.pool.run(int(spans.size()) * strips, [&](int task) {
    run_strip(mixed, gates, spans[task / strips], layer, task % strips, out);
  });
}

}  // namespace
}  // namespace tokenmill
