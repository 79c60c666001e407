// Implements hyper-connections, in which a row holds several residual streams side by side.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

void mix_streams(Workspace& workspace, Rows x, Rows gates, Rows out) {
  const float share = float(out.width) / float(x.width);
  for_rows(workspace, x.count, x.width, [&](int row) {
    for (int i = 0; i < out.width; i += kGroup) {
      GroupValues sums{};
      for (int first = 0; first < x.width; first += out.width) {
        UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          const int column = first + i + v * kLanes;
          sums[v] += load<F32>(x[row] + column) / (1.0f + exp(-load<F32>(gates[row] + column)));
        }
      }
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        store(out[row] + i + v * kLanes, sums[v] * share);
      }
    }
  });
}

void add_to_streams(Workspace& workspace, Rows x, Rows addend, Rows weights, Rows out) {
  for_rows(workspace, x.count, x.width, [&](int row) {
    const int width = addend.width;
    const float* from = addend[row];
    for (int stream = 0; stream < weights.width; ++stream) {
      const float *residual = x[row] + stream * width, weight = weights[row][stream];
      float* to = out[row] + stream * width;
      for (int i = 0; i < width; i += kLanes) {
        store_first(to + i, load<F32>(residual + i) + load<F32>(from + i) * weight, width - i);
      }
    }
  });
}

void dot_by_head(Workspace& workspace, Rows a, Rows b, Rows out) {
  const int dim = a.width / out.width;
  for_rows(workspace, a.count, a.width, [&](int row) {
    for (int head = 0; head < out.width; ++head) {
      out[row][head] = dot(a[row] + head * dim, b[row] + head * dim, dim);
    }
  });
}

}  // namespace
}  // namespace tokenmill
