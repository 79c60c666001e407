// Defines what the tiles of attention share. A tile is a few queries over one partition of a cache.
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
      prefetch_stream(blocks[line % kPartitionBlocks] + line / kPartitionBlocks * kCacheLine);
    }
    bytes += kBytes;
  }
};

// Selects some of a partition's keys. It may be empty, and may reach past either end.
struct KeyRange {
  int begin, end;

  KeyRange in_partition(int index) const {
    return {begin - index * kPartition, end - index * kPartition};
  }
  int first_vector() const { return begin / kLanes * kLanes; }
  // Keeps the lanes of x, which starts at key i, that are in the range.
  INLINE F32 mask(F32 x, int i, float rest) const {
    const bool is_inside = begin <= i && i + kLanes <= end;
    return is_inside ? x : lanes_between(x, begin - i, end - i, rest);
  }
};

// Holds a query that is rounded to 16 bits. Its elements follow it in memory.
struct RoundedQuery {
  float scale, sum;

  int16_t* elements() { return reinterpret_cast<int16_t*>(this + 1); }
  static size_t bytes(int head_dim) {
    return sizeof(RoundedQuery) + round_up(head_dim, kPanel) * 2;
  }
};

struct Query {
  const float* values;
  RoundedQuery* rounded;  // for an integer cache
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

INLINE F32 add_product(F32 sum, F32 a, F32 b) { return multiply_add(a, b, sum); }
INLINE I32 add_product(I32 sum, U32 a, U32 b) { return dot_words(sum, a, b); }

// Computes sums[r][v] += row(r) * column(v), holding the shorter side in registers.
template <class Sum, int kRows, int kVectors, class Row, class Column>
INLINE void add_outer_product(Sum (&sums)[kRows][kVectors], const Row& row, const Column& column) {
  using Factor = decltype(row(0));
  if constexpr (kRows < kVectors) {
    Factor rows[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) rows[r] = row(r);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Factor x = column(v);
      UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = add_product(sums[r][v], rows[r], x);
    }
  } else {
    Factor columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = column(v);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Factor x = row(r);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = add_product(sums[r][v], x, columns[v]);
    }
  }
}

}  // namespace
}  // namespace tokenmill
