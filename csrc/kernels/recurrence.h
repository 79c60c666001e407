// Computes the recurrences of Gated DeltaNet and Mamba-2. Prefill and decoding take the same steps,
// a token at a time, so a state does not depend on how its tokens were chunked.
#pragma once

#include <cmath>

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

// Says what one token does to one value head.
struct Gates {
  float decay;
  float strength;  // of what it writes: DeltaNet's beta, or Mamba's time step
  float direct;    // how much of that is read at once: its query times its key, or Mamba's D
};

INLINE int key_head_of(const RecurrentHeads& heads, int head) {
  return heads.tiled ? head % heads.key_heads : head / (heads.value_heads / heads.key_heads);
}

void normalize_queries_and_keys(const float* from, const RecurrentHeads& heads, float* to) {
  const int dim = heads.key_dim;
  for (int head = 0; head < 2 * heads.key_heads; ++head, from += dim, to += dim) {
    const float length = head < heads.key_heads ? 1 / std::sqrt(float(dim)) : 1;
    const float scale = length / std::sqrt(dot(from, from, dim) + 1e-6f);
    for (int i = 0; i < dim; ++i) to[i] = from[i] * scale;
  }
}

void compute_gates(const float* queries, const float* dt, const float* beta,
                   const Recurrence& recurrence, Gates* gates) {
  const RecurrentHeads& heads = recurrence.heads;
  for (int head = 0; head < heads.value_heads; ++head) {
    const float biased = dt[head] + recurrence.dt_bias[head];
    const float softplus = biased > 20 ? biased : std::log1p(std::exp(biased));
    const float time = min(max(softplus, recurrence.min_dt), recurrence.max_dt);
    const float decay = exp(splat(-recurrence.decay_rate[head] * time))[0];
    const float* query = queries + key_head_of(heads, head) * heads.key_dim;
    gates[head] = beta ? Gates{decay, 1 / (1 + std::exp(-beta[head])),
                               dot(query, query + heads.key_width(), heads.key_dim)}
                       : Gates{decay, time, recurrence.skip[head]};
  }
}

// Each of these two applies one token to one strip of a head's state, whose columns do not affect
// each other.
INLINE void apply_delta_rule(const float* query, const float* key, int key_dim, const float* value,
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
    correction[v] = (wanted - recalled[v] * gates.decay) * gates.strength;
    store_first(out + v * kLanes, read[v] * gates.decay + correction[v] * gates.direct,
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

INLINE void apply_mamba(const float* query, const float* key, int key_dim, const float* value,
                        int columns, Gates gates, const float* from, float* to, float* out) {
  F32 written[kStripVectors], read[kStripVectors];
  UNROLL for (int v = 0; v < kStripVectors; ++v) {
    const F32 x = first_lanes(load<F32>(value + v * kLanes), columns - v * kLanes, 0);
    written[v] = x * gates.strength;
    read[v] = x * gates.direct;
  }
  for (int i = 0; i < key_dim; ++i) {
    const F32 write_share = splat(key[i]), read_share = splat(query[i]);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const F32 faded = load<F32>(from + i * kStrip + v * kLanes) * gates.decay;
      const F32 state = multiply_add(written[v], write_share, faded);
      store(to + i * kStrip + v * kLanes, state);
      read[v] = multiply_add(state, read_share, read[v]);
    }
  }
  UNROLL for (int v = 0; v < kStripVectors; ++v) {
    store_first(out + v * kLanes, read[v], columns - v * kLanes);
  }
}

template <auto kApply>
void run_strip(Rows queries_and_keys, Rows qkv, const Gates* gates, const Span& span,
               const StateLayer& state, const RecurrentHeads& heads, int strip, Rows out) {
  const int head = strip / heads.strips(), first = strip % heads.strips() * kStrip;
  const int query = key_head_of(heads, head) * heads.key_dim;
  const int keys = heads.key_width(), column = head * heads.value_dim + first;
  const size_t offset = strip * heads.strip_floats();
  float* from = state.slot(span.source < 0 ? span.saves[0].slot : span.source) + offset;
  if (span.source < 0) std::memset(from, 0, heads.strip_floats() * sizeof(float));
  int row = span.first_row;
  for (const StateMark& save : span.saves) {
    float* to = state.slot(save.slot) + offset;
    for (; row < span.first_row + save.position - span.first_position; ++row, from = to) {
      const float* x = queries_and_keys[row] + query;
      kApply(x, x + keys, heads.key_dim, qkv[row] + 2 * keys + column, heads.value_dim - first,
             gates[size_t(row) * heads.value_heads + head], from, to, out[row] + column);
    }
  }
}

void recur(Workspace& workspace, Rows qkv, Rows dt, const Rows* beta, std::span<const Span> spans,
           const StateLayer& state, const Recurrence& recurrence, Rows out) {
  const RecurrentHeads& heads = recurrence.heads;
  const int width = beta ? round_up(2 * heads.key_width(), kGroup) : 0;
  const size_t floats = size_t(qkv.count) * width + kGroup;
  auto* scratch = static_cast<float*>(
      workspace.scratch(sizeof(float) * floats + sizeof(Gates) * qkv.count * heads.value_heads));
  auto* gates = reinterpret_cast<Gates*>(scratch + floats);
  const Rows normalized{scratch, qkv.count, width, width};
  for_rows(workspace, qkv.count, qkv.width, [&](int row) {
    if (beta) normalize_queries_and_keys(qkv[row], heads, normalized[row]);
    compute_gates(beta ? normalized[row] : qkv[row], dt[row], beta ? (*beta)[row] : nullptr,
                  recurrence, gates + size_t(row) * heads.value_heads);
  });
  const int strips = heads.value_heads * heads.strips();
  const auto run = beta ? run_strip<apply_delta_rule> : run_strip<apply_mamba>;
  workspace.pool.run(int(spans.size()) * strips, [&](int task) {
    run(beta ? normalized : qkv, qkv, gates, spans[task / strips], state, heads, task % strips,
        out);
  });
}

}  // namespace
}  // namespace tokenmill
