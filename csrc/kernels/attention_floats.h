// Computes a tile of attention over a cache of floats.
#pragma once

#include "attention_tile.h"

namespace tokenmill {
namespace {

template <KvType T, int kRows>
INLINE void score_keys(const Partition& partition, const Query* queries, KeyRange keys, float scale,
                       float (*scores)[kPartition], auto& prefetcher) {
  constexpr int kBlocks = kTilePanels<kRows>, kVectors = kBlocks * kPanelVectors;
  const int first = keys.begin / kBlockTokens / kBlocks * kBlocks;
  for (int block = first; block * kBlockTokens < keys.end; block += kBlocks) {
    const uint8_t* const* halves = partition.keys + block;
    F32 sums[kRows][kVectors] = {};
    for (int d = 0; d < partition.head_dim; ++d) {
      prefetcher.template advance<kBlocks * kPanel * sizeof(KvElement<T>)>();
      add_outer_product(
          sums, [&](int r) { return splat(queries[r].values[d]); },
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

// Turns scores into weights. A hidden key's weight is exactly 0, so it changes no sum.
INLINE void weigh(float* scores, KeyRange visible, KeyRange keys, Partial& partial) {
  F32 peaks = splat(-kInfinity), totals{};
  for (int i = keys.first_vector(); i < keys.end; i += kLanes) {
    peaks = max(peaks, visible.mask(load<F32>(scores + i), i, -kInfinity));
  }
  const float peak = lane_max(peaks);
  for (int i = keys.first_vector(); i < keys.end; i += kLanes) {
    const F32 weights = visible.mask(exp(load<F32>(scores + i) - peak), i, 0);
    store(scores + i, weights);
    totals += weights;
  }
  partial.peak = peak;
  partial.total = lane_sum(totals);
}

template <KvType T, int kRows, int kPanels>
INLINE void sum_values(const Partition& partition, const float (*weights)[kPartition],
                       KeyRange keys, int first_dim, Partials partials, auto& prefetcher) {
  constexpr int kVectors = kPanels * kPanelVectors, kSize = sizeof(KvElement<T>);
  const int padded_dim = round_up(partition.head_dim, kPanel);
  F32 sums[kRows][kVectors] = {};
  for (int key = keys.begin; key < keys.end;) {
    const int block = key / kBlockTokens;
    const uint8_t* values =
        partition.values[block] + (key % kBlockTokens * padded_dim + first_dim) * kSize;
    for (const int end = min(keys.end, (block + 1) * kBlockTokens); key < end; ++key) {
      prefetcher.template advance<kPanels * kPanel * kSize>();
      add_outer_product(
          sums, [&](int r) { return splat(weights[r][key]); },
          [&](int v) { return load_kv<T>(values, v * kLanes); });
      values += padded_dim * kSize;
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      store(partials[r].sums() + first_dim + v * kLanes, sums[r][v]);
    }
  }
}

template <KvType T, int kRows, bool kPrefetches>
  requires(!is_integer(T))
void attend_tile(const Partition& partition, const Query* queries, KeyRange keys, Scoring scoring,
                 Partials partials) {
  const float scale = scoring.scale;
  alignas(kCacheLine) float scores[kRows][kPartition];
  Prefetcher<kPrefetches> prefetcher{partition.upcoming};
  score_keys<T, kRows>(partition, queries, keys, scale, scores, prefetcher);
  for (int r = 0; r < kRows; ++r) {
    for (int i = keys.first_vector(); scoring.cap && i < keys.end; i += kLanes) {
      store(scores[r] + i, soft_cap(load<F32>(scores[r] + i), scoring.cap));
    }
    if (queries[r].visible.begin <= 0 && queries[r].visible.end >= kPartition) {
      weigh(scores[r], {0, kPartition}, {0, kPartition},
            partials[r]);  // so that the masks fold away
    } else {
      weigh(scores[r], queries[r].visible, keys, partials[r]);
    }
  }

  constexpr int kWide = kTilePanels<kRows> * kPanel;
  int dim = 0;
  for (; dim + kWide <= partition.value_dim; dim += kWide) {
    sum_values<T, kRows, kTilePanels<kRows>>(partition, scores, keys, dim, partials, prefetcher);
  }
  for (; dim < partition.value_dim; dim += kPanel) {
    sum_values<T, kRows, 1>(partition, scores, keys, dim, partials, prefetcher);
  }
}

}  // namespace
}  // namespace tokenmill
