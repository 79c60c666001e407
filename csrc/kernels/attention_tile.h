// Attention of a few queries over one stretch of a sequence's cache.
#pragma once

#include "kv_cache.h"

namespace tokenmill {
namespace {

// A context is cut at fixed multiples of this. Each stretch gets a softmax of its own, and the
// results are merged in order, so a query's answer does not depend on how the work was shared out.
constexpr int kStretchBlocks = 8;
constexpr int kStretch = kStretchBlocks * kBlockTokens;
constexpr int kQueryTile = min(kAccumulators / kPanelVectors, 8);

struct Stretch {
  const uint8_t* keys[kStretchBlocks];      // the last block repeats where the sequence ends early
  const uint8_t* upcoming[kStretchBlocks];  // the blocks of the stretch that comes next
  size_t half_bytes;
  int head_dim;
};

// Fetches the next stretch at the pace at which this one is read. Walking all its blocks side by
// side, each from start to end, is the order that memory serves fastest.
struct Lookahead {
  const uint8_t* const* blocks;
  size_t bytes = 0;

  template <int kBytes>
  INLINE void advance() {
    UNROLL for (int ahead = 0; ahead < kBytes; ahead += kCacheLine) {
      if (kBytes < kCacheLine && bytes % kCacheLine) break;
      const size_t line = (bytes + ahead) / kCacheLine;
      __builtin_prefetch(blocks[line % kStretchBlocks] + line / kStretchBlocks * kCacheLine);
    }
    bytes += kBytes;
  }
};

struct Query {
  const float* values;
  int visible;  // how many of the stretch's keys it attends to: zero or less for none
};

// A softmax that is not yet normalized. The weighted sum of values follows it in memory.
struct alignas(kCacheLine) Partial {
  float peak, total;

  float* sums() { return reinterpret_cast<float*>(this + 1); }
  static size_t bytes(int head_dim) { return sizeof(Partial) + round_up(head_dim, kPanel) * 4; }
};

struct Partials {
  uint8_t* data;
  size_t stride;

  Partial& operator[](size_t i) const { return *reinterpret_cast<Partial*>(data + i * stride); }
  Partials from(size_t i) const { return {data + i * stride, stride}; }
};

// How many panels wide a tile of kRows can be. Few rows need width to hide the latency of their
// sums.
template <int kRows>
constexpr int kTilePanels = kRows * 4 * kPanelVectors <= kAccumulators   ? 4
                            : kRows * 2 * kPanelVectors <= kAccumulators ? 2
                                                                         : 1;

// sums[r][v] += scalar(r) * vector(v), holding the shorter side in registers.
template <int kRows, int kVectors, class Scalar, class Vector>
INLINE void add_outer_product(F32 (&sums)[kRows][kVectors], const Scalar& scalar,
                              const Vector& vector) {
  if constexpr (kRows < kVectors) {
    F32 scalars[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) scalars[r] = splat(scalar(r));
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 x = vector(v);
      UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = multiply_add(scalars[r], x, sums[r][v]);
    }
  } else {
    F32 vectors[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = vector(v);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 x = splat(scalar(r));
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          multiply_add(x, vectors[v], sums[r][v]);
    }
  }
}

template <KvType T, int kRows>
INLINE void score_keys(const Stretch& stretch, const Query* queries, int keys, float scale,
                       float (*scores)[kStretch], Lookahead& lookahead) {
  constexpr int kBlocks = kTilePanels<kRows>, kVectors = kBlocks * kPanelVectors;
  for (int block = 0; block * kBlockTokens < keys; block += kBlocks) {
    const uint8_t* const* halves = stretch.keys + block;
    F32 sums[kRows][kVectors] = {};
    for (int d = 0; d < stretch.head_dim; ++d) {
      lookahead.advance<kBlocks * kPanel * sizeof(KvElement<T>)>();
      add_outer_product(
          sums, [&](int r) { return queries[r].values[d]; },
          [&](int v) {
            return load_kv<T>(halves[v / kPanelVectors],
                              d * kBlockTokens + v % kPanelVectors * kLanes);
          });
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(scores[r] + block * kBlockTokens + v * kLanes, sums[r][v] * scale);
      }
    }
  }
}

// The scales or the minimums of u8 keys or values, from key `i` of the stretch on.
template <auto kOffset>
INLINE F32 load_u8_factors(const Stretch& stretch, bool of_values, int i) {
  const uint8_t* half = stretch.keys[i / kBlockTokens] + of_values * stretch.half_bytes;
  return load<F32>(half + kOffset(stretch.half_bytes, i % kBlockTokens));
}

// Takes products with u8 elements to products with the keys that they stand for.
INLINE void restore_scores(const Stretch& stretch, const float* query, int keys, float scale,
                           float* scores) {
  F32 sums{};
  int d = 0;
  for (; d + kLanes <= stretch.head_dim; d += kLanes) sums += load<F32>(query + d);
  float sum = lane_sum(sums);
  for (; d < stretch.head_dim; ++d) sum += query[d];
  for (int i = 0; i < keys; i += kLanes) {
    const F32 shift = load_u8_factors<min_offset>(stretch, false, i) * (sum * scale);
    store(scores + i, multiply_add(load<F32>(scores + i),
                                   load_u8_factors<scale_offset>(stretch, false, i), shift));
  }
}

// Folds the values' scales into the weights, and returns the weighted sum of their minimums.
INLINE float absorb_value_factors(const Stretch& stretch, int visible, int keys, float* weights) {
  F32 shifts{};
  for (int i = 0; i < keys; i += kLanes) {
    const F32 weight = load<F32>(weights + i);
    shifts += first_lanes(weight * load_u8_factors<min_offset>(stretch, true, i), visible - i, 0);
    store(weights + i,
          first_lanes(weight * load_u8_factors<scale_offset>(stretch, true, i), visible - i, 0));
  }
  return lane_sum(shifts);
}

// Turns scores into weights. A hidden key's weight is exactly 0, so it changes no sum.
INLINE void weigh(float* scores, int visible, int keys, Partial& partial) {
  F32 peaks = splat(-kInfinity), totals{};
  for (int i = 0; i < keys; i += kLanes) {
    peaks = max(peaks, first_lanes(load<F32>(scores + i), visible - i, -kInfinity));
  }
  const float peak = lane_max(peaks);
  for (int i = 0; i < keys; i += kLanes) {
    const F32 weights = first_lanes(exp(load<F32>(scores + i) - peak), visible - i, 0);
    store(scores + i, weights);
    totals += weights;
  }
  partial.peak = peak;
  partial.total = lane_sum(totals);
}

template <KvType T, int kRows, int kPanels>
INLINE void sum_values(const Stretch& stretch, const float (*weights)[kStretch],
                       const float* shifts, int keys, int first_dim, Partials partials,
                       Lookahead& lookahead) {
  constexpr int kVectors = kPanels * kPanelVectors, kSize = sizeof(KvElement<T>);
  const int padded_dim = round_up(stretch.head_dim, kPanel);
  F32 sums[kRows][kVectors] = {};
  for (int block = 0; block * kBlockTokens < keys; ++block) {
    const uint8_t* values = stretch.keys[block] + stretch.half_bytes + first_dim * kSize;
    for (int key = block * kBlockTokens; key < min(keys, (block + 1) * kBlockTokens); ++key) {
      lookahead.advance<kPanels * kPanel * kSize>();
      add_outer_product(
          sums, [&](int r) { return weights[r][key]; },
          [&](int v) { return load_kv<T>(values, v * kLanes); });
      values += padded_dim * kSize;
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      store(partials[r].sums() + first_dim + v * kLanes, sums[r][v] + shifts[r]);
    }
  }
}

// The queries are in order of position, and the last sees at least one key.
template <KvType T, int kRows>
void attend_tile(const Stretch& stretch, const Query* queries, float scale, Partials partials) {
  const int keys = min(queries[kRows - 1].visible, kStretch);
  alignas(kCacheLine) float scores[kRows][kStretch];
  Lookahead lookahead{stretch.upcoming};
  score_keys<T, kRows>(stretch, queries, keys, scale, scores, lookahead);
  float shifts[kRows] = {};
  for (int r = 0; r < kRows; ++r) {
    if (T == KvType::u8) restore_scores(stretch, queries[r].values, keys, scale, scores[r]);
    weigh(scores[r], queries[r].visible, keys, partials[r]);
    if (T == KvType::u8)
      shifts[r] = absorb_value_factors(stretch, queries[r].visible, keys, scores[r]);
  }

  constexpr int kWide = kTilePanels<kRows> * kPanel;
  int dim = 0;
  for (; dim + kWide <= stretch.head_dim; dim += kWide) {
    sum_values<T, kRows, kTilePanels<kRows>>(stretch, scores, shifts, keys, dim, partials,
                                             lookahead);
  }
  for (; dim < stretch.head_dim; dim += kPanel) {
    sum_values<T, kRows, 1>(stretch, scores, shifts, keys, dim, partials, lookahead);
  }
}

}  // namespace
}  // namespace tokenmill
