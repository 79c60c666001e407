// Implements the operations that treat each row separately.
#pragma once

#include <cmath>

#include "simd.h"

namespace tokenmill {
namespace {

INLINE void normalize_part(const float* x, const Norm& norm, int offset, float* out) {
  const int width = norm.width;
  F32 sums{}, squares{};
  for (int i = 0; norm.centered && i < width; i += kLanes) {
    sums += first_lanes(load<F32>(x + i), width - i, 0);
  }
  const float mean = lane_sum(sums) / float(width);
  for (int i = 0; i < width; i += kLanes) {
    const F32 values = first_lanes(load<F32>(x + i) - mean, width - i, 0);
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(lane_sum(squares) / float(width) + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const F32 scaled = (load<F32>(x + i) - mean) * scale * load<F32>(norm.weight + offset + i);
    store_first(out + i, norm.bias ? scaled + load<F32>(norm.bias + offset + i) : scaled,
                width - i);
  }
}

void normalize(Workspace& workspace, Rows x, const Norm& norm, Rows out) {
  for_rows(workspace, x.count, x.width, [&](int row) {
    for (int first = 0; first < x.width; first += norm.width) {
      normalize_part(x[row] + first, norm, first % norm.period, out[row] + first);
    }
  });
}

// Calls combine(x, y) on a group of each row of a and b at a time. It leaves its result in x. If a
// is narrower, each of its columns stands for a head of b.
template <class Combine>
void elementwise(Workspace& workspace, Rows a, Rows b, Rows out, const Combine& combine) {
  const bool is_broadcast = a.width < out.width;
  const int heads = is_broadcast ? a.width : 1, head_dim = out.width / heads;
  for_rows(workspace, out.count, out.width, [&](int row) {
    for (int head = 0, width = head_dim; head < heads; ++head) {
      const float *left = a[row] + head, *right = b[row] + head * width;
      float* to = out[row] + head * width;
      for (int i = 0; i < width; i += kGroup) {
        GroupValues x, y;
        UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          x[v] = is_broadcast ? splat(*left) : load<F32>(left + i + v * kLanes);
          y[v] = load<F32>(right + i + v * kLanes);
        }
        combine(x, y);
        if (head && width - i < kGroup) {  // a whole group might run into the next row
          std::memcpy(to + i, x, (width - i) * sizeof(float));
        } else {
          UNROLL for (int v = 0; v < kGroupVectors; ++v) store(to + i + v * kLanes, x[v]);
        }
      }
    }
  });
}

void add(Workspace& workspace, Rows a, Rows b, float b_scale, Rows out) {
  elementwise(workspace, a, b, out, [=](GroupValues& x, GroupValues& y) INLINED {
    UNROLL for (int v = 0; v < kGroupVectors; ++v) x[v] += y[v] * b_scale;
  });
}

// Evaluates a polynomial, highest power first, for several vectors, whose latencies then overlap.
template <int kTerms>
INLINE void evaluate(const float (&terms)[kTerms], const GroupValues& x, GroupValues& out) {
  UNROLL for (F32& sum : out) sum = splat(terms[0]);
  UNROLL for (int i = 1; i < kTerms; ++i) {
    UNROLL for (int v = 0; v < kGroupVectors; ++v) out[v] =
        multiply_add(out[v], x[v], splat(terms[i]));
  }
}

// Computes max(x, 0) - |x| * tail(|x|) to within 1e-7, for the normal distribution's tail. The
// first polynomial is a minimax fit to its base-2 logarithm, and falls without bound. The second is
// 2^x.
INLINE void gelu(GroupValues& x) {
  GroupValues sizes, logs, shifted, powers;
  UNROLL for (int v = 0; v < kGroupVectors; ++v) sizes[v] = abs(x[v]);
  evaluate({-2.27585524e-06f, 3.2967835e-05f, -0.000157278019f, -0.000202480537f, 0.00714278346f,
            -0.0525464344f, -0.459193076f, -1.15110697f, -0.999999917f},
           sizes, logs);
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    logs[v] = max(logs[v], splat(-64));
    shifted[v] = logs[v] + (kRounder + 127);
    logs[v] -= shifted[v] - (kRounder + 127);
  }
  evaluate(
      {1.32764718e-3f, 9.67554133e-3f, 5.55071327e-2f, 0.240221197f, 0.693146967f, 1.00000007f},
      logs, powers);
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const F32 tail = powers[v] * F32(U32(shifted[v]) << 23);
    x[v] = multiply_add(-min(sizes[v], splat(64)), tail, max(x[v], F32{}));
  }
}

template <Function kFunction>
INLINE F32 apply(F32 x, const Activation& activation) {
  switch (kFunction) {
    case Function::silu:
      return silu(x);
    case Function::gelu_tanh:
      return x / (1.0f + exp(-1.59576912f * x * (1.0f + 0.044715f * x * x)));
    case Function::gelu:
      return x;  // `activate` has computed it, for a whole group
    case Function::relu:
      return max(x, F32{});
    case Function::relu2:
      return max(x, F32{}) * max(x, F32{});
    case Function::signed_sqrt:
      return by_lane<F32>([&](int i) {
        const float root = std::sqrt(max(std::abs(x[i] * activation.factor), 1e-6f));
        return x[i] ? std::copysign(root, x[i]) : 0;
      });
    case Function::sigmoid:
      return 1.0f / (1.0f + exp(-x));
    case Function::clamped_silu:
      x = min(x, splat(activation.limit));
      return x / (1.0f + exp(-activation.factor * x));
    case Function::soft_cap:
      return soft_cap(x, activation.limit);
    case Function::clamp:
      return clamp(x, activation.factor, activation.limit);
    case Function::scale:
      return x * activation.factor;
  }
}

void activate(Workspace& workspace, Rows x, Activation activation, const Rows* times, Rows out) {
  with_constant<0, int(Function::scale)>(int(activation.function), [&]<int I> {
    elementwise(
        workspace, x, times ? *times : x, out, [=](GroupValues& gates, GroupValues& ups) INLINED {
          if (Function(I) == Function::gelu) gelu(gates);
          UNROLL for (int v = 0; v < kGroupVectors; ++v) {
            if (Function(I) == Function::clamped_silu) {
              ups[v] = clamp(ups[v], -activation.limit, activation.limit) + 1.0f;
            }
            gates[v] = apply<Function(I)>(gates[v], activation) * (times ? ups[v] : splat(1));
          }
        });
  });
}

// Dimension i of a head is rotated with dimension i + pairs. Those past 2 * pairs are copied.
void rotate(Workspace& workspace, Rows x, Rows angles, int head_dim, Rows out) {
  const int pairs = angles.width / 2;
  for_rows(workspace, x.count, x.width, [&](int row) {
    const float *cos = angles[row], *sin = cos + pairs;
    for (int head = 0; head < x.width; head += head_dim) {
      const float* __restrict from = x[row] + head;
      float* __restrict to = out[row] + head;
      for (int i = 0; i < pairs; ++i) to[i] = from[i] * cos[i] - from[i + pairs] * sin[i];
      for (int i = 0; i < pairs; ++i) to[i + pairs] = from[i + pairs] * cos[i] + from[i] * sin[i];
      for (int i = 2 * pairs; i < head_dim; ++i) to[i] = from[i];
    }
  });
}

float maximum(const float* values, int count) {
  F32 peaks = splat(-kInfinity), invalid{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 x = first_lanes(load<F32>(values + i), count - i, -kInfinity);
    peaks = max(peaks, x);
    invalid = F32(I32(invalid) | (x != x));  // all ones is a NaN
  }
  return lane_max(peaks) + lane_sum(invalid);
}

double exponentiate(const float* values, int count, float peak, float scale, float* out) {
  constexpr int kRun = 1024;  // short runs keep the float sums accurate
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    F32 sums{};
    for (int i = first; i < min(count, first + kRun); i += kLanes) {
      const F32 weights = first_lanes(exp((load<F32>(values + i) - peak) * scale), count - i, 0);
      store(out + i, weights);
      sums += weights;
    }
    total += lane_sum(sums);
  }
  return total;
}

}  // namespace
}  // namespace tokenmill
