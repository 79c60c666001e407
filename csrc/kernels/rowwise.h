// Operations in which each row stands alone.
#pragma once

#include <cmath>

#include "simd.h"

namespace tokenmill {
namespace {

void rms_norm(Workspace& workspace, Rows x, const float* weight, float epsilon, Rows out) {
  for_rows(workspace, x.count, x.width, [&](int row) {
    F32 squares{};
    for (int i = 0; i < x.width; i += kLanes) {
      const F32 values = first_lanes(load<F32>(x[row] + i), x.width - i, 0);
      squares = multiply_add(values, values, squares);
    }
    const float scale = 1 / std::sqrt(lane_sum(squares) / float(x.width) + epsilon);
    for (int i = 0; i < x.width; i += kLanes) {
      store(out[row] + i, load<F32>(x[row] + i) * scale * load<F32>(weight + i));
    }
  });
}

template <class Combine>
void elementwise(Workspace& workspace, Rows a, Rows b, Rows out, const Combine& combine) {
  for_rows(workspace, a.count, a.width, [&](int row) {
    const float *left = a[row], *right = b[row];
    float* to = out[row];
    for (int i = 0, width = a.width; i < width; i += kLanes) {
      store(to + i, combine(load<F32>(left + i), load<F32>(right + i)));
    }
  });
}

void add(Workspace& workspace, Rows a, Rows b, Rows out) {
  elementwise(workspace, a, b, out, [](F32 x, F32 y) { return x + y; });
}

void silu_gate(Workspace& workspace, Rows gate, Rows up, Rows out) {
  elementwise(workspace, gate, up, out, [](F32 x, F32 y) { return x / (1.0f + exp(-x)) * y; });
}

// Dimension i of a head turns with dimension i + pairs. Those past 2 * pairs do not turn.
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
