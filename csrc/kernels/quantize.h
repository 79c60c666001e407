// Chooses scales and codes. Each lane works on a separate output. Nothing here is fused or
// summed across lanes, so every tier makes the same bytes.
#pragma once

#include "repack.h"

namespace tokenmill {
namespace {

using GroupWeights = F32[kGroup];

// Stores f16s, and returns the rounded values.
INLINE F32 store_rounded(uint8_t* to, F32 values) {
  store_f16(to, clamp(values, -kLargestF16, kLargestF16));
  return load_f16(to);
}

INLINE F32 reciprocal(F32 x) { return abs(x) < 1e-30f ? F32{} : 1.0f / x; }

// Returns zero, or NaN if a weight is not finite. Adding it to a scale makes the fault show.
INLINE F32 nan_if_not_finite(const GroupWeights& weights) {
  F32 sum{};
  for (F32 weight : weights) sum += weight * 0.0f;
  return sum;
}

// Stores the codes for which scale * code + minimum is nearest to each weight.
INLINE void encode(const Layout& layout, const GroupWeights& weights, F32 scale, F32 minimum, int v,
                   uint8_t* group) {
  const F32 inverse = reciprocal(scale);
  Quads quads = {};
  UNROLL for (int i = 0; i < kGroup; ++i) {
    const F32 code = clamp((weights[i] - minimum) * inverse, 0, float((1 << layout.bits) - 1));
    quads[i / 4] |= (U32(round_to_int(code)) & 0xff) << i % 4 * 8;
  }
  store_codes(layout, quads, v, group);
}

// Quantizes symmetrically. The weight of the largest magnitude gets the code -128.
void quantize_q8_0(const GroupWeights& weights, int v, uint8_t* group) {
  constexpr Layout kLayout = layout_of(Format::q8_0);
  F32 peak{};
  for (F32 weight : weights) peak = abs(weight) > abs(peak) ? weight : peak;
  const F32 scale = store_rounded(group + kLayout.code_bytes() + v * kLanes * 2,
                                  peak / -128.0f + nan_if_not_finite(weights));
  encode(kLayout, weights, scale, scale * -128.0f, v, group);
}

struct Grid {
  F32 scale, minimum;
};

// Returns the grid of codes 0 to `top` with the least squared error, weighted by importance.
// Several grids near the weights' range are tried, and each is refined by least squares.
Grid fit_grid(const GroupWeights& weights, const float* importance, float top) {
  F32 low{}, high = weights[0];  // a nested minimum cannot be above zero
  float max_importance = 1e-30f;
  for (int i = 0; i < kGroup; ++i) {
    low = min(low, weights[i]);
    high = max(high, weights[i]);
    max_importance = max(max_importance, importance[i]);
  }
  // The search uses units in which the min-max grid is the integers.
  const F32 unit = (high - low) / top, per_unit = reciprocal(unit);
  GroupWeights y;
  float shares[kGroup], total = 0;
  F32 sum_y{};
  for (int i = 0; i < kGroup; ++i) {
    y[i] = (weights[i] - low) * per_unit;
    // The importance is only an estimate, so every weight counts for a little.
    shares[i] = importance[i] / max_importance + 1e-3f;
    total += shares[i];
    sum_y += y[i] * shares[i];
  }

  const auto error_of = [&](Grid grid) {
    const F32 inverse = reciprocal(grid.scale);
    F32 error{};
    for (int i = 0; i < kGroup; ++i) {
      const F32 offset = y[i] - grid.minimum;
      const F32 miss = round(clamp(offset * inverse, 0, top)) * grid.scale - offset;
      error += miss * miss * shares[i];
    }
    return error;
  };
  Grid best{splat(1), F32{}};
  F32 least_error = error_of(best);
  for (const float below : {-0.3f, 0.0f, 0.35f}) {
    for (const float above : {-0.3f, 0.0f, 0.35f}) {
      F32 sum_x{}, sum_xx{}, sum_xy{};
      for (int i = 0; i < kGroup; ++i) {
        const F32 code = round(y[i] * ((top + below + above) / top) - below),
                  shared = code * shares[i];
        sum_x += shared;
        sum_xx += shared * code;
        sum_xy += shared * y[i];
      }
      const F32 scale =
          (sum_xy * total - sum_x * sum_y) * reciprocal(sum_xx * total - sum_x * sum_x);
      const Grid grid{scale, min((sum_y - scale * sum_x) / total, -low * per_unit)};
      const F32 error = error_of(grid);
      const I32 better = (error < least_error) & (scale > 0.0f);
      least_error = better ? error : least_error;
      best = {better ? grid.scale : best.scale, better ? grid.minimum : best.minimum};
    }
  }
  return {best.scale * unit + nan_if_not_finite(weights), best.minimum * unit + low};
}

// Quantizes the `count` groups from `first` on that share a header, to q4_k or q5_k.
void quantize_nested(const Layout& layout, const GroupWeights* weights, const float* importance,
                     int first, int count, int v, uint8_t* panel) {
  Grid grids[kGroupsPerHeader];
  F32 widest{}, lowest{};
  for (int g = 0; g < count; ++g) {
    grids[g] =
        fit_grid(weights[g], importance + (first + g) * kGroup, float((1 << layout.bits) - 1));
    widest = max(widest, grids[g].scale) + grids[g].scale * 0.0f;
    lowest = min(lowest, grids[g].minimum);
  }
  // Rounded away from zero, so that the largest multiple fits a byte even among f16's subnormals.
  uint8_t* header = panel + layout.header_offset(first) + v * kLanes * 2;
  const Grid step{store_rounded(header, widest / 254.5f + 0x1p-25f),
                  store_rounded(header + kPanel * 2, lowest / 254.5f - 0x1p-25f)};
  for (int g = 0; g < count; ++g) {
    const F32 scales = round(clamp(grids[g].scale * reciprocal(step.scale), 1, 255));
    const F32 minimums = round(clamp(grids[g].minimum * reciprocal(step.minimum), 0, 255));
    uint8_t* group = panel + layout.group_offset(first + g);
    uint8_t* fields = group + layout.code_bytes() + v * kLanes;
    for (int i = 0; i < kLanes; ++i) {
      fields[i] = uint8_t(round_to_int(scales)[i]);
      fields[kPanel + i] = uint8_t(round_to_int(minimums)[i]);
    }
    encode(layout, weights[g], scales * step.scale, minimums * step.minimum, v, group);
  }
}

}  // namespace
}  // namespace tokenmill
