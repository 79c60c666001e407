// Computes the attention of a few queries over one partition of a sequence's cache.
#pragma once

#include "kv_cache.h"

namespace tokenmill {
namespace {

// A context is cut at fixed multiples of this. Each partition gets a separate softmax, and the
// results are merged in order, so a query's output does not depend on how the work was divided.
constexpr int kPartitionBlocks = 8;
constexpr int kPartition = kPartitionBlocks * kBlockTokens;
constexpr int kQueryTile = min(kAccumulators / kPanelVectors, 8);

struct Partition {
  // If the sequence or the window ends within the partition, the nearest block in use repeats.
  const uint8_t *keys[kPartitionBlocks], *values[kPartitionBlocks];
  const uint8_t* upcoming[kPartitionBlocks];  // the blocks of the next partition
  size_t half_bytes;
  int head_dim, value_dim;
};

// Prefetches the next partition at the pace at which this one is read. Walking all its blocks side
// by side, each from start to end, is the order that memory serves fastest.
template <bool kIsOn>
struct Prefetcher {
  const uint8_t* const* blocks;
  size_t bytes = 0;

  template <int kBytes>
  INLINE void advance() {
    UNROLL for (int ahead = 0; kIsOn && ahead < kBytes; ahead += kCacheLine) {
      if (kBytes < kCacheLine && bytes % kCacheLine) break;
      const size_t line = (bytes + ahead) / kCacheLine;
      __builtin_prefetch(blocks[line % kPartitionBlocks] + line / kPartitionBlocks * kCacheLine);
    }
    bytes += kBytes;
  }
};

// Selects some of a partition's keys. It may be empty, and may reach past either end.
struct KeyRange {
  int begin, end;

  int first_vector() const { return begin / kLanes * kLanes; }
  // Keeps the lanes of x, which starts at key i, that are in the range.
  INLINE F32 mask(F32 x, int i, float rest) const {
    const bool is_inside = begin <= i && i + kLanes <= end;
    return is_inside ? x : lanes_between(x, begin - i, end - i, rest);
  }
};

struct Query {
  const float* values;
  KeyRange visible;
};

// Holds a softmax that is not yet normalized. The weighted sum of values follows it in memory.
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

// A tile of kRows is this many panels wide. Few rows need more width to hide their latency.
template <int kRows>
constexpr int kTilePanels = kRows * 4 * kPanelVectors <= kAccumulators   ? 4
                            : kRows * 2 * kPanelVectors <= kAccumulators ? 2
                                                                         : 1;

// Computes sums[r][v] += scalar(r) * vector(v), holding the shorter side in registers.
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

// Loads the scales or the minimums of u8 keys or values, from key `i` of the partition on.
template <auto kOffset>
INLINE F32 load_u8_factors(const Partition& partition, bool of_values, int i) {
  const uint8_t* half = (of_values ? partition.values : partition.keys)[i / kBlockTokens];
  return load<F32>(half + kOffset(partition.half_bytes, i % kBlockTokens));
}

// Turns products with u8 elements into products with the dequantized keys.
INLINE void restore_scores(const Partition& partition, const float* query, KeyRange keys,
                           float scale, float* scores) {
  F32 sums{};
  int d = 0;
  for (; d + kLanes <= partition.head_dim; d += kLanes) sums += load<F32>(query + d);
  float sum = lane_sum(sums);
  for (; d < partition.head_dim; ++d) sum += query[d];
  for (int i = keys.first_vector(); i < keys.end; i += kLanes) {
    const F32 shift = load_u8_factors<min_offset>(partition, false, i) * (sum * scale);
    store(scores + i, multiply_add(load<F32>(scores + i),
                                   load_u8_factors<scale_offset>(partition, false, i), shift));
  }
}

// Folds the values' scales into the weights, and returns the weighted sum of their minimums.
INLINE float absorb_value_factors(const Partition& partition, KeyRange visible, KeyRange keys,
                                  float* weights) {
  F32 shifts{};
  for (int i = keys.first_vector(); i < keys.end; i += kLanes) {
    const F32 weight = load<F32>(weights + i);
    shifts += visible.mask(weight * load_u8_factors<min_offset>(partition, true, i), i, 0);
    store(weights + i,
          visible.mask(weight * load_u8_factors<scale_offset>(partition, true, i), i, 0));
  }
  return lane_sum(shifts);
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
                       const float* shifts, KeyRange keys, int first_dim, Partials partials,
                       auto& prefetcher) {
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

// The queries are in order of position. Only keys that one of them sees are sure to be initialized.
template <KvType T, int kRows, bool kPrefetches>
void attend_tile(const Partition& partition, const Query* queries, Scoring scoring,
                 Partials partials) {
  const KeyRange keys{max(queries[0].visible.begin, 0),
                      min(queries[kRows - 1].visible.end, kPartition)};
  if (keys.begin >= keys.end) return;
  const float scale = scoring.scale;
  alignas(kCacheLine) float scores[kRows][kPartition];
  Prefetcher<kPrefetches> prefetcher{partition.upcoming};
  score_keys<T, kRows>(partition, queries, keys, scale, scores, prefetcher);
  float shifts[kRows] = {};
  for (int r = 0; r < kRows; ++r) {
    if (T == KvType::u8) restore_scores(partition, queries[r].values, keys, scale, scores[r]);
    for (int i = keys.first_vector(); scoring.cap && i < keys.end; i += kLanes) {
      store(scores[r] + i, soft_cap(load<F32>(scores[r] + i), scoring.cap));
    }
    if (queries[r].visible.begin <= 0 && queries[r].visible.end >= kPartition) {
      weigh(scores[r], {0, kPartition}, {0, kPartition},
            partials[r]);  // so that the masks fold away
    } else {
      weigh(scores[r], queries[r].visible, keys, partials[r]);
    }
    if (T == KvType::u8)
      shifts[r] = absorb_value_factors(partition, queries[r].visible, keys, scores[r]);
  }

  constexpr int kWide = kTilePanels<kRows> * kPanel;
  int dim = 0;
  for (; dim + kWide <= partition.value_dim; dim += kWide) {
    sum_values<T, kRows, kTilePanels<kRows>>(partition, scores, shifts, keys, dim, partials,
                                             prefetcher);
  }
  for (; dim < partition.value_dim; dim += kPanel) {
    sum_values<T, kRows, 1>(partition, scores, shifts, keys, dim, partials, prefetcher);
  }
}

}  // namespace
}  // namespace tokenmill
