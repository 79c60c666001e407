// Computes a causal convolution of each channel over the tokens. Its state is its latest inputs.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kChannelRun = 512;

void convolve_run(Rows x, const Span& span, const StateLayer& state, const Convolution& convolution,
                  int first, Rows out) {
  const Rows weights = convolution.weights;
  const int taps = weights.count, past = convolution.history(), stride = weights.stride;
  const int count = min(kChannelRun, stride - first);
  float history[kMaxHistory][kChannelRun];  // a copy, since its slot may be written next
  for (int i = 0; i < past; ++i) {
    if (span.source < 0) {
      std::memset(history[i], 0, count * sizeof(float));
    } else {
      std::memcpy(history[i], state.slot(span.source) + size_t(i) * stride + first, count * 4);
    }
  }
  const auto input = [&](int token) {
    return token < 0 ? history[past + token] : x[span.first_row + token] + first;
  };
  for (int token = 0; token < span.count; ++token) {
    const float* inputs[kMaxHistory + 1];
    for (int tap = 0; tap < taps; ++tap) {
      inputs[tap] = input(token - past + tap * convolution.dilation);
    }
    float* to = out[span.first_row + token] + first;
    for (int c = 0; c < count; c += kGroup) {
      GroupValues sums;
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        sums[v] = load<F32>(convolution.bias + first + c + v * kLanes);
      }
      for (int tap = 0; tap < taps; ++tap) {
        UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          const F32 weight = load<F32>(weights[tap] + first + c + v * kLanes);
          sums[v] = multiply_add(load<F32>(inputs[tap] + c + v * kLanes), weight, sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        store(to + c + v * kLanes, convolution.applies_silu ? silu(sums[v]) : sums[v]);
      }
    }
  }
  for (const StateMark& save : span.saves) {
    for (int i = 0; i < past; ++i) {
      std::memcpy(state.slot(save.slot) + size_t(i) * stride + first,
                  input(save.position - span.first_position - past + i), count * sizeof(float));
    }
  }
}

void convolve(Workspace& workspace, Rows x, std::span<const Span> spans, const StateLayer& state,
              const Convolution& convolution, Rows out) {
  const int runs = ceil_div(x.width, kChannelRun);
  workspace.pool.run(int(spans.size()) * runs, [&](int task) {
    convolve_run(x, spans[task / runs], state, convolution, task % runs * kChannelRun, out);
  });
}

}  // namespace
}  // namespace tokenmill
