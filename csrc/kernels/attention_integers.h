// Computes a tile of attention over a cache of integers. Queries and the softmax's weights are
// rounded to 16 bits, so both products are exact sums of integers.
#pragma once

#include "attention_tile.h"

namespace tokenmill {
namespace {

INLINE void round_query(const float* values, int head_dim, float scale, RoundedQuery& to) {
  const Head head(values, head_dim);
  to.scale = quantize_head(head, to.elements()).scale * scale;
  F32 sums{};
  for (int d = 0; d < head.padded_dim; d += kLanes) sums += load<F32>(head.values + d);
  to.sum = lane_sum(sums) * scale;
}

// Loads the scales (0) or the offsets (1) of a partition's halves, from key `i` on.
template <KvType T>
INLINE F32 load_factors(const Partition& partition, const uint8_t* const* halves, int which,
                        unsigned i) {
  const size_t first = kv_element_bytes(T, partition.head_dim);
  return load<F32>(halves[i / kBlockTokens] + first +
                   (which * kBlockTokens + i % kBlockTokens) * 4);
}

// Returns exp(x) for x up to 0, to within 4 parts in a million, which is finer than a weight's
// rounding. It goes no lower than exp(-32), which keeps subnormals out of later products.
INLINE F32 rough_exp(F32 x) {
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
  const F32 bounded = max(x, splat(-32));
  const F32 shifted = multiply_add(bounded, splat(kLog2E), splat(kBiasedRounder));
  const F32 rest = multiply_add(bounded, splat(kLog2E), kBiasedRounder - shifted);
  F32 series = splat(0.00958285314f);
  UNROLL for (float term : {0.0559064267f, 0.240240986f, 0.693124193f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return series * F32(U32(shifted) << 23);
}

template <KvType T, int kRows>
INLINE void score_integer_keys(const Partition& partition, const Query* queries, KeyRange keys,
                               float (*scores)[kPartition], auto& prefetcher) {
  constexpr int kBlocks = kTilePanels<kRows>, kVectors = kBlocks * kPanelVectors;
  const int first = keys.begin / kBlockTokens / kBlocks * kBlocks;
  const int16_t* elements[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) elements[r] = queries[r].rounded->elements();
  for (int block = first; block * kBlockTokens < keys.end; block += kBlocks) {
    const uint8_t* const* halves = partition.keys + block;
    I32 sums[kRows][kVectors] = {};
    for (int pair = 0; 2 * pair < partition.head_dim; pair += 2) {
      UNROLL for (int p = pair; p < pair + 2; ++p) {
        prefetcher.template advance<kBlocks * kPanel * 2 * sizeof(KvElement<T>)>();
        add_outer_product(
            sums, [&](int r) { return splat_pair(elements[r] + 2 * p); },
            [&](int v) {
              return load_kv_pairs<T>(halves[v / kPanelVectors],
                                      p * kBlockTokens + v % kPanelVectors * kLanes);
            });
      }
    }
    prefetcher.template advance<kBlocks * kv_half_bytes(T, 0)>();
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 scales = load_factors<T>(partition, halves, 0, v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        F32 score = to_float(sums[r][v]) * queries[r].rounded->scale * scales;
        if constexpr (T == KvType::u8) {
          const F32 offsets = load_factors<T>(partition, halves, 1, v * kLanes);
          score = multiply_add(offsets, splat(queries[r].rounded->sum), score);
        }
        store(scores[r] + block * kBlockTokens + v * kLanes, score);
      }
    }
  }
}

// Holds a tile's weights, with the values' scales in them. Those of one row add up to
// kLargestLength, so their product with the values fits 32 bits.
template <int kRows>
struct RoundedWeights {
  alignas(kCacheLine) int16_t elements[kRows][kPartition];
  Factors factors[kRows];
};

// Turns scores into weights. A hidden key's weight is exactly 0, so it changes no sum. Each pass
// covers all the rows, so that one row's work fills the wait for another's.
template <KvType T, int kRows, bool kSeesAll>
INLINE void weigh_for_integers(const Partition& partition, const Query* queries, KeyRange keys,
                               float (*scores)[kPartition], RoundedWeights<kRows>& rounded,
                               Partials partials, auto& prefetcher) {
  const int first = kSeesAll ? 0 : keys.first_vector(), end = kSeesAll ? kPartition : keys.end;
  const auto masked = [&](int r, F32 x, int i, float rest) {
    return kSeesAll ? x : queries[r].visible.mask(x, i, rest);
  };
  F32 peaks[kRows];
  UNROLL for (F32& peak : peaks) peak = splat(-kInfinity);
  for (int i = first; i < end; i += kLanes) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      peaks[r] = max(peaks[r], masked(r, load<F32>(scores[r] + i), i, -kInfinity));
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) partials[r].peak = lane_max(peaks[r]);

  float inverses[kRows];
  for (int r = 0; r < kRows; ++r) {
    const float peak = partials[r].peak;
    F32 totals{}, scaled_totals{}, offsets{};
    for (int i = first; i < end; i += kLanes) {
      prefetcher.template advance<2 * kCacheLine>();  // or memory would idle during the softmax
      const F32 weights = masked(r, rough_exp(load<F32>(scores[r] + i) - peak), i, 0);
      const auto times = [&](int which) {
        return masked(r, weights * load_factors<T>(partition, partition.values, which, i), i, 0);
      };
      totals += weights;
      if (T == KvType::u8) offsets += times(1);
      const F32 scaled = times(0);
      scaled_totals += scaled;
      store(scores[r] + i, scaled);
    }
    partials[r].total = lane_sum(totals);
    const float scale = max(lane_sum(scaled_totals), 1e-33f) * (1 / kLargestLength);
    rounded.factors[r] = {scale, T == KvType::u8 ? lane_sum(offsets) : 0};
    inverses[r] = 1 / scale;
  }
  for (int i = first; i < end; i += kLanes) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 shifted =
          multiply_add(load<F32>(scores[r] + i), splat(inverses[r]), splat(kRounder));
      store_low_bits(rounded.elements[r] + i, I32(shifted));
    }
  }
}

template <KvType T, int kRows, int kPanels>
INLINE void sum_integer_values(const Partition& partition, const RoundedWeights<kRows>& weights,
                               KeyRange keys, int first_dim, Partials partials, auto& prefetcher) {
  constexpr int kVectors = kPanels * kPanelVectors, kPairBytes = 2 * sizeof(KvElement<T>);
  constexpr int kPairs = kBlockTokens / 2;
  const int padded_dim = round_up(partition.head_dim, kPanel);
  I32 sums[kRows][kVectors] = {};
  for (int block = keys.begin / kBlockTokens; block * kBlockTokens < keys.end; ++block) {
    const uint8_t* values = partition.values[block] + first_dim * kPairBytes;
    UNROLL for (int pair = 0; pair < kPairs; ++pair, values += padded_dim * kPairBytes) {
      if (prefetcher.bytes < 2 * kPartitionBlocks * partition.half_bytes) {
        prefetcher.template advance<kPanels * kPanel * kPairBytes>();
      }
      add_outer_product(
          sums,
          [&](int r) { return splat_pair(weights.elements[r] + block * kBlockTokens + 2 * pair); },
          [&](int v) { return load_kv_pairs<T>(values, v * kLanes); });
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Factors factors = weights.factors[r];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      store(partials[r].sums() + first_dim + v * kLanes,
            multiply_add(to_float(sums[r][v]), splat(factors.scale), splat(factors.offset)));
    }
  }
}

template <KvType T, int kRows, bool kPrefetches>
  requires(is_integer(T))
void attend_tile(const Partition& partition, const Query* queries, KeyRange keys, Scoring scoring,
                 Partials partials) {
  // Any bytes are valid integers, so whole blocks are multiplied.
  keys = {keys.begin / kBlockTokens * kBlockTokens, round_up(keys.end, kBlockTokens)};
  alignas(kCacheLine) float scores[kRows][kPartition];
  Prefetcher<kPrefetches> prefetcher{partition.upcoming};
  score_integer_keys<T, kRows>(partition, queries, keys, scores, prefetcher);
  for (int r = 0; scoring.cap && r < kRows; ++r) {
    for (int i = keys.begin; i < keys.end; i += kLanes) {
      store(scores[r] + i, soft_cap(load<F32>(scores[r] + i), scoring.cap));
    }
  }
  RoundedWeights<kRows> weights;
  if (queries[kRows - 1].visible.begin <= 0 && queries[0].visible.end >= kPartition) {
    weigh_for_integers<T, kRows, true>(partition, queries, keys, scores, weights, partials,
                                       prefetcher);
  } else {
    weigh_for_integers<T, kRows, false>(partition, queries, keys, scores, weights, partials,
                                        prefetcher);
  }
  prefetcher.template advance<kPartitionBlocks * kv_half_bytes(T, 0)>();

  constexpr int kWide = kTilePanels<kRows> * kPanel;
  int dim = 0;
  for (; dim + kWide <= partition.value_dim; dim += kWide) {
    sum_integer_values<T, kRows, kTilePanels<kRows>>(partition, weights, keys, dim, partials,
                                                     prefetcher);
  }
  for (; dim < partition.value_dim; dim += kPanel) {
    sum_integer_values<T, kRows, 1>(partition, weights, keys, dim, partials, prefetcher);
  }
}

}  // namespace
}  // namespace tokenmill
