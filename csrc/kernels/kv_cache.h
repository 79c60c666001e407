// Writes and reads the elements of the paged cache.
#pragma once

#include <vector>

#include "simd.h"

namespace tokenmill {
namespace {

template <KvType T>
using KvElement = std::conditional_t<T == KvType::f32, float,
                                     std::conditional_t<T == KvType::f16, uint16_t, uint8_t>>;

template <class Visit>
INLINE void with_kv_type(KvType type, const Visit& visit) {
  with_constant<0, int(KvType::u8)>(int(type),
                                    [&]<int I> { visit.template operator()<KvType(I)>(); });
}

template <KvType T>
INLINE F32 load_kv(const uint8_t* half, int index) {
  const uint8_t* at = half + index * sizeof(KvElement<T>);
  return T == KvType::f32 ? load<F32>(at) : T == KvType::f16 ? load_f16(at) : to_float(load_u8(at));
}

// In a u8 half, an element stands for its token's scale times the element, plus its token's
// minimum.
INLINE size_t scale_offset(size_t half_bytes, int slot) {
  return half_bytes + (slot - 2 * kBlockTokens) * 4;
}
INLINE size_t min_offset(size_t half_bytes, int slot) {
  return half_bytes + (slot - kBlockTokens) * 4;
}

INLINE void quantize_head(const float* values, int head_dim, uint8_t* elements, uint8_t* half,
                          int slot) {
  F32 highs = splat(-kInfinity), negated_lows = highs, invalid{};
  for (int d = 0; d < head_dim; d += kLanes) {
    const F32 x = load<F32>(values + d);
    highs = max(highs, first_lanes(x, head_dim - d, -kInfinity));
    negated_lows = max(negated_lows, first_lanes(-x, head_dim - d, -kInfinity));
    invalid += x * 0.0f;  // a NaN must not turn into a plausible byte
  }
  const float low = -lane_max(negated_lows), range = lane_max(highs) - low + lane_sum(invalid);
  const float inverse = range > 1e-30f ? 255 / range : 0;
  for (int d = 0; d < round_up(head_dim, kPanel); d += kLanes) {
    const I32 codes = round_to_int((load<F32>(values + d) - low) * inverse);
    for (int i = 0; i < kLanes; ++i) elements[d + i] = uint8_t(codes[i]);
  }
  store(half + scale_offset(kv_half_bytes(KvType::u8, head_dim), slot), range / 255);
  store(half + min_offset(kv_half_bytes(KvType::u8, head_dim), slot), low);
}

// Writes one token's key or value. Dimension d goes to element first + d * step of `half`.
template <KvType T>
void store_head(const float* from, int head_dim, uint8_t* half, int slot, int first, int step) {
  const int padded_dim = round_up(head_dim, kPanel);
  float values[kMaxHeadDim];
  std::memset(values + padded_dim - kPanel, 0, kPanel * sizeof(float));
  std::memcpy(values, from, head_dim * sizeof(float));

  KvElement<T> elements[kMaxHeadDim];
  if constexpr (T == KvType::u8) {
    quantize_head(values, head_dim, elements, half, slot);
  } else if constexpr (T == KvType::f16) {
    for (int d = 0; d < padded_dim; d += kLanes) {
      // A value out of range fails its request as NaN. An infinite key could pass for a masked one.
      const F32 x = load<F32>(values + d);
      store_f16(elements + d, abs(x) <= kLargestF16 ? x : splat(kNaN));
    }
  } else {
    std::memcpy(elements, values, padded_dim * sizeof(float));
  }
  for (int d = 0; d < padded_dim; ++d) {
    store(half + (first + d * step) * sizeof(KvElement<T>), elements[d]);
  }
}

// Lays a half of keys out as a half of values, as far as dimension `dims`.
template <KvType T>
void keys_as_values(const uint8_t* keys, int head_dim, int dims, uint8_t* values) {
  using Element = KvElement<T>;
  constexpr int kTile = kPanel * kBlockTokens;
  for (int first = 0; first < dims; first += kPanel) {
    // Four perfect shuffles transpose a tile, and each is a loop that compilers vectorize.
    Element tiles[2][kTile];
    std::memcpy(tiles[0], keys + first * kBlockTokens * sizeof(Element), sizeof tiles[0]);
    UNROLL for (int round = 0; round < 4; ++round) {
      for (int i = 0; i < kTile / 2; ++i) {
        tiles[1 - round % 2][2 * i] = tiles[round % 2][i];
        tiles[1 - round % 2][2 * i + 1] = tiles[round % 2][i + kTile / 2];
      }
    }
    for (int token = 0; token < kBlockTokens; ++token) {
      std::memcpy(values + (token * round_up(head_dim, kPanel) + first) * sizeof(Element),
                  tiles[0] + token * kPanel, kPanel * sizeof(Element));
    }
  }
  const size_t factors = kv_element_bytes(T, head_dim);
  std::memcpy(values + factors, keys + factors, kv_half_bytes(T, head_dim) - factors);
}

void store_kv(Workspace& workspace, Rows keys, Rows values, std::span<const Span> spans,
              const KvLayer& cache) {
  // Work is divided by block, since its keys share cache lines, and a new one must be paged in.
  struct Run {
    int block, first_slot, first_row, count;
  };
  std::vector<Run> runs;
  for (const Span& span : spans) {
    for (int i = 0; i < span.count; i += runs.back().count) {
      const int position = span.first_position + i, slot = position % kBlockTokens;
      runs.push_back({span.tables[cache.table][position / kBlockTokens], slot, span.first_row + i,
                      min(kBlockTokens - slot, span.count - i)});
    }
  }
  const int dim = cache.head_dim, rows_each = ceil_div(keys.count, int(runs.size()));
  with_kv_type(cache.type, [&]<KvType T> {
    for_rows(workspace, int(runs.size()), 2 * rows_each * keys.width, [&](int index) {
      const Run& run = runs[index];
      for (int head = 0; head < cache.heads; ++head) {
        uint8_t* half = cache.keys(run.block, head);
        for (int i = 0; i < run.count; ++i) {
          const int row = run.first_row + i, slot = run.first_slot + i;
          store_head<T>(keys[row] + head * dim, dim, half, slot, slot, kBlockTokens);
          if (cache.latent_dim) continue;
          store_head<T>(values[row] + head * dim, dim, half + cache.half_bytes(), slot,
                        slot * round_up(dim, kPanel), 1);
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
