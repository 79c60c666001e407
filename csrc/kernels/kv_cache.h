// Writes and reads the elements of the paged cache.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

template <KvType T>
using KvElement = std::conditional_t<T == KvType::f32, float, uint16_t>;

template <class Visit>
INLINE void with_kv_type(KvType type, const Visit& visit) {
  with_constant<0, int(KvType::f16)>(int(type),
                                     [&]<int I> { visit.template operator()<KvType(I)>(); });
}

template <KvType T>
INLINE F32 load_kv(const uint8_t* half, int index) {
  const uint8_t* at = half + index * sizeof(KvElement<T>);
  return T == KvType::f32 ? load<F32>(at) : load_f16(at);
}

// Writes one token's key or value. Dimension d goes to element first + d * step of `half`.
template <KvType T>
void store_head(const float* from, int head_dim, uint8_t* half, int first, int step) {
  const int padded_dim = round_up(head_dim, kPanel);
  float values[kMaxHeadDim];
  std::memset(values + padded_dim - kPanel, 0, kPanel * sizeof(float));
  std::memcpy(values, from, head_dim * sizeof(float));

  KvElement<T> elements[kMaxHeadDim];
  for (int d = 0; d < padded_dim; d += kLanes) {
    if constexpr (T == KvType::f32) {
      store(elements + d, load<F32>(values + d));
    } else {
      store_f16(elements + d, clamp(load<F32>(values + d), -kLargestF16, kLargestF16));
    }
  }
  for (int d = 0; d < padded_dim; ++d) {
    store(half + (first + d * step) * sizeof(KvElement<T>), elements[d]);
  }
}

void store_kv(Workspace& workspace, Rows keys, Rows values, std::span<const Span> spans,
              const KvLayer& cache) {
  const int dim = cache.head_dim;
  with_kv_type(cache.type, [&]<KvType T> {
    // By head, since the tokens of a block share their keys' cache lines.
    workspace.pool.run(cache.heads, [&](int head) {
      for (const Span& span : spans) {
        for (int i = 0; i < span.count; ++i) {
          const int row = span.first_row + i, position = span.first_position + i;
          const int slot = position % kBlockTokens;
          uint8_t* half = cache.keys(span.blocks[position / kBlockTokens], head);
          store_head<T>(keys[row] + head * dim, dim, half, slot, kBlockTokens);
          store_head<T>(values[row] + head * dim, dim, half + cache.half_bytes(),
                        slot * round_up(dim, kPanel), 1);
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
