// Defines vector helpers, written once over the tier's primitives.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

#include "../kernels.h"
#include TIER_HEADER

namespace tokenmill {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kGroupVectors = kGroup / kLanes;
using GroupValues = F32[kGroupVectors];
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLargestF16 = 65504;

// These two also take vectors. Where `a` is NaN, so is the result.
template <class T>
constexpr INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr INLINE T max(T a, T b) {
  return b > a ? b : a;
}

// Fetches into the L2 cache, which can wait for more lines at once than L1 can.
INLINE void prefetch_stream(const void* address) { __builtin_prefetch(address, 0, 2); }

// Returns the vector whose lane i is lane(i).
template <class V, class Lane>
INLINE V by_lane(const Lane& lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return V{lane(I)...};
  }(std::make_integer_sequence<int, kLanes>());
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE U32 splat_pair(const int16_t* from) { return U32{} + load<uint32_t>(from); }
INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7fffffff); }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// Adding this to a float of less than 2^22 rounds it, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE F32 round(F32 x) { return x + kRounder - kRounder; }
INLINE I32 round_to_int(F32 x) { return I32(U32(x + kRounder) - U32(splat(kRounder))); }

INLINE F32 clamp(F32 x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

template <int kDistance, class V>
INLINE V swap_lanes(V x) {
  return by_lane<V>([&](int i) { return x[i ^ kDistance]; });
}

// Combines the lanes pairwise until kWidth different values are left.
template <int kWidth = 1, int kDistance = kLanes / 2, class V, class Combine>
INLINE V fold(V x, const Combine& combine) {
  if constexpr (kDistance < kWidth) {
    return x;
  } else {
    return fold<kWidth, kDistance / 2>(combine(x, swap_lanes<kDistance>(x)), combine);
  }
}

INLINE float lane_sum(F32 x) {
  return fold(x, [](F32 a, F32 b) { return a + b; })[0];
}

INLINE float lane_max(F32 x) {
  return fold(x, [](F32 a, F32 b) { return max(a, b); })[0];
}

// Returns the first `count` lanes of x, and `rest` in the others.
INLINE F32 first_lanes(F32 x, int count, float rest) {
  return by_lane<I32>([](int i) { return i; }) < count ? x : splat(rest);
}

// Returns lanes `begin` to `end` of x, and `rest` in the others.
INLINE F32 lanes_between(F32 x, int begin, int end, float rest) {
  const I32 lanes = by_lane<I32>([](int i) { return i; });
  return (lanes >= begin) & (lanes < end) ? x : splat(rest);
}

// Leaves alone what follows the first `count` floats, which another thread may own.
INLINE void store_first(float* to, F32 x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

// Stores as many of each lane's low bits as an Integer has.
template <class Integer>
INLINE void store_low_bits(Integer* to, I32 x) {
  typedef Integer Integers __attribute__((vector_size(kLanes * sizeof(Integer))));
  store(to, __builtin_convertvector(x, Integers));
}

// This is accurate to 2 ulp. It is 0 below -64, which keeps subnormals out of later products.
INLINE F32 exp(F32 x) {
  const F32 bounded = clamp(x, -64, 88);
  const F32 shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  const F32 exponent = shifted - kRounder;
  F32 rest = multiply_add(exponent, splat(-0.693359375f), bounded);  // ln 2, in two parts
  rest = multiply_add(exponent, splat(2.12194440e-4f), rest);
  F32 series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return x < -64.0f ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

INLINE F32 silu(F32 x) { return x / (1.0f + exp(-x)); }

INLINE F32 soft_cap(F32 x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0f); }

INLINE float dot(const float* a, const float* b, int count) {
  F32 sums{};
  for (int i = 0; i < count; i += kLanes) {
    sums = multiply_add(first_lanes(load<F32>(a + i), count - i, 0),
                        first_lanes(load<F32>(b + i), count - i, 0), sums);
  }
  return lane_sum(sums);
}

// Calls visit.template operator()<value>(), for a value from kFirst to kLast.
template <int kFirst, int kLast, class Visit>
INLINE void with_constant(int value, const Visit& visit) {
  if constexpr (kFirst < kLast) {
    if (value != kFirst) return with_constant<kFirst + 1, kLast>(value, visit);
  }
  visit.template operator()<kFirst>();
}

template <class Visit>
INLINE void with_format(Format format, const Visit& visit) {
  with_constant<0, kFormats - 1>(int(format),
                                 [&]<int I> { visit.template operator()<Format(I)>(); });
}

// Calls visit(row) for each row, on several threads when there is enough work to pay for that.
template <class Visit>
void for_rows(Workspace& workspace, int rows, int width, const Visit& visit) {
  const int step = ceil_div(4096, width);
  workspace.pool.run(ceil_div(rows, step), [&](int task) {
    for (int row = task * step; row < min(rows, (task + 1) * step); ++row) visit(row);
  });
}

}  // namespace
}  // namespace tokenmill
