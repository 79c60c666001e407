// Rounds a row of inputs to the form that a dot product takes. Every scale belongs to one row, so
// no row's rounding depends on another row.
#pragma once

#include "groups.h"

namespace tokenmill {
namespace {

INLINE void load_group(const float* from, int count, GroupValues& to) {
  UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
    to[v] = first_lanes(load<F32>(from + v * kLanes), count - v * kLanes, 0);
  }
}

// Magnitudes are compared as integers, so that a NaN wins and reaches the output.
INLINE int32_t peak_bits(const GroupValues& values) {
  I32 magnitudes{};
  UNROLL for (F32 x : values) magnitudes = max(magnitudes, I32(abs(x)));
  return fold(magnitudes, [](I32 a, I32 b) { return max(a, b); })[0];
}

// Returns the integer that a group's largest input is rounded to. Where sums have 16 bits, the
// inputs that go into one must not add up to more than any weights could bear.
template <Format F>
INLINE float top_level(const GroupValues& from, float peak) {
  using Dot = DotOf<F>;
  constexpr int kTop = std::numeric_limits<typename Dot::Input>::max();
  constexpr int kReach = layout_of(F).reach(), kTerms = kGroup / 2 / kRuns<F>;
  if constexpr (!Dot::kSumsHalves || kReach * kTerms * kTop <= INT16_MAX) {
    return kTop;
  } else {
    // Each limit leaves a half for the rounding of each term. A pair's product saturates.
    constexpr float kSumLimit = INT16_MAX / kReach - kTerms / 2;
    constexpr float kPairLimit = INT16_MAX / (kReach + layout_of(F).center()) - 1;
    constexpr int kVectors = kGroup / kLanes / kRuns<F>;
    F32 load = splat(1.0f / kTop);  // the largest share of a limit, for a top level of 1
    UNROLL for (int run = 0; run < kRuns<F>; ++run) {
      F32 sums{};
      UNROLL for (int v = run * kVectors; v < (run + 1) * kVectors; ++v) {
        const F32 sizes = abs(from[v]) * (1 / peak), pairs = sizes + swap_lanes<1>(sizes);
        load = max(load, pairs * (1 / kPairLimit));
        sums += pairs;
      }
      load = max(load, fold<4>(sums, [](F32 a, F32 b) { return a + b; }) * (1 / kSumLimit));
    }
    return min(__builtin_floorf(1.00001f / lane_max(load)), float(kTop));
  }
}

constexpr int32_t kExponentStep = 1 << 23;

// Raises the peaks of a stretch's groups until they differ only by powers of two. One stays as it
// is: the one that leaves the least squared error.
INLINE void align_peaks(int32_t (&peaks)[kGroupsPerHeader]) {
  const int32_t highest = std::ranges::max(peaks);
  if (highest >= std::bit_cast<int32_t>(kInfinity) - kExponentStep) {
    std::ranges::fill(peaks, std::bit_cast<int32_t>(kNaN));
    return;
  }
  const int32_t lowest = max(highest - 40 * kExponentStep, 20 * kExponentStep);
  UNROLL for (int32_t& peak : peaks) peak = max(peak, lowest);
  const auto raise = [](auto peak, auto like) {
    return peak + ((like - peak) & (kExponentStep - 1));
  };
  // An error is ranked by its high bits, above the index of the peak that stays.
  I32 best = I32{} + INT32_MAX;
  const int32_t to_unit = std::bit_cast<int32_t>(1.0f) - max(highest, lowest);
  UNROLL for (int first = 0; first < kGroupsPerHeader; first += kLanes) {
    const I32 index = by_lane<I32>([&](int i) { return (first + i) % kGroupsPerHeader; });
    const I32 like = by_lane<I32>([&](int i) { return peaks[(first + i) % kGroupsPerHeader]; });
    F32 errors{};
    UNROLL for (int32_t peak : peaks) {
      const F32 size = F32(raise(I32{} + peak, like) + (to_unit & -kExponentStep));
      errors = multiply_add(size, size, errors);
    }
    best = min(best, (I32(errors) & -kGroupsPerHeader) | index);
  }
  const int32_t like =
      peaks[fold(best, [](I32 a, I32 b) { return min(a, b); })[0] % kGroupsPerHeader];
  UNROLL for (int32_t& peak : peaks) peak = raise(peak, like);
}

template <Format F, bool = layout_of(F).quantized>
struct InputGroup {
  float values[kGroup];
};

template <Format F>
struct InputGroup<F, true> {
  using Dot = DotOf<F>;
  static constexpr int kSums = layout_of(F).has_min ? layout_of(F).parts : 1;
  typename Dot::Input values[kGroup];
  int32_t starts[kRuns<F>];
  float scale, rounder, sums[kSums];

  template <Format kPacked>
  INLINE void assign(const GroupValues& from, float peak) {
    const float top = top_level<kPacked>(from, peak > 1e-30f && peak < kInfinity ? peak : 1);
    const float inverse = peak > 1e-30f ? top / peak : 0;
    // Without its last two bits, its product with kRounder is exact.
    scale = std::bit_cast<float>(std::bit_cast<uint32_t>(peak * (1 / top)) & ~3u);
    rounder = scale * -kRounder;

    constexpr int kVectors = kGroup / kLanes, kCenter = layout_of(kPacked).center();
    I32 integers[kVectors];
    int32_t rounded[kGroup];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      integers[v] = round_to_int(from[v] * inverse) << 16 >> 16;
      store(rounded + v * kLanes, Dot::arrange(integers[v]));
    }
    // Sums one of `count` equal pieces, into lane 0 for the first two of every four, and lane 2.
    const auto sum_piece = [&](int index, int count) INLINED {
      I32 totals{};
      UNROLL for (int v = 0; v < kVectors / count; ++v) {
        totals += integers[index * kVectors / count + v];
      }
      return fold<4>(totals + swap_lanes<1>(totals), [](I32 a, I32 b) { return a + b; });
    };
    UNROLL for (int run = 0; run < kRuns<F>; ++run) {
      const I32 totals = sum_piece(run, kRuns<F>);
      starts[run] = Dot::start(kCenter, totals[0], totals[2]);
    }
    UNROLL for (int part = 0; part < kSums; ++part) {
      const I32 totals = sum_piece(part, kSums);
      sums[part] = float(totals[0] + totals[2]) * scale;
    }
    for (int i = 0; i < kGroup; ++i) values[i] = typename Dot::Input(rounded[i]);
  }
};

// Holds one row's stretch. `assign` takes the `width` inputs that are left in the row.
template <Format F, bool = layout_of(F).nested>
struct InputGroups {
  InputGroup<F> groups[kStretch<F>];

  template <Format kPacked>
  INLINE void assign(const float* from, int width) {
    for (int g = 0; g < kStretch<F> && g * kGroup < width; ++g) {
      GroupValues values;
      load_group(from + g * kGroup, width - g * kGroup, values);
      if constexpr (layout_of(F).quantized) {
        groups[g].template assign<kPacked>(values, std::bit_cast<float>(peak_bits(values)));
      } else {
        std::memcpy(groups[g].values, values, sizeof values);
      }
    }
  }
};

template <Format F>
struct InputGroups<F, true> {
  InputGroup<F> groups[kGroupsPerHeader];
  // An eighth of the largest scale. In these units a group's sum fits 16 bits, and is rounded far
  // more finely than its terms were.
  float unit;
  int16_t sums[2 * max(kMinimumPairs<F>, 1)];

  template <Format kPacked>
  INLINE void assign(const float* from, int width) {
    constexpr int kSums = InputGroup<F>::kSums;
    const int count = min(ceil_div(width, kGroup), kGroupsPerHeader);
    GroupValues values[kGroupsPerHeader];
    int32_t peaks[kGroupsPerHeader] = {}, largest_scale = std::bit_cast<int32_t>(1e-37f);
    for (int g = 0; g < count; ++g) {
      load_group(from + g * kGroup, width - g * kGroup, values[g]);
      peaks[g] = peak_bits(values[g]);
    }
    if (DotOf<F>::kSharesScale) align_peaks(peaks);
    for (int g = 0; g < count; ++g) {
      groups[g].template assign<kPacked>(values[g], std::bit_cast<float>(peaks[g]));
      largest_scale = max(largest_scale, std::bit_cast<int32_t>(groups[g].scale));
    }
    unit = std::bit_cast<float>(largest_scale) / 8;
    const float per_unit = 1 / unit;
    std::memset(sums, 0, sizeof sums);
    for (int g = 0; g < count; ++g) {
      InputGroup<F>& group = groups[g];
      for (int part = 0; kMinimumPairs<F> && part < kSums; ++part) {
        sums[g * kSums + part] = std::bit_cast<int32_t>(group.sums[part] * per_unit + kRounder);
      }
      if (!DotOf<F>::kSharesScale) continue;
      const int32_t exponent =
          std::bit_cast<int32_t>(group.scale) - largest_scale + 3 * kExponentStep;
      UNROLL for (int32_t& start : group.starts) start += exponent;
      group.rounder = -std::bit_cast<float>(std::bit_cast<int32_t>(kRounder) + exponent);
    }
  }
};

template <Format F>
using InputStretch = InputGroups<first_alike<F>()>;

}  // namespace
}  // namespace tokenmill
