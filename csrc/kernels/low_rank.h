// Multiplies by LoRA's B matrix. As an ordinary packed matrix, a rank of 16 would be half padding.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kUpdateRows = min(max(kAccumulators * 2 / 3 / kGroupVectors, 1), 4);
constexpr int kUpdatePrefetchWords = 1024;

template <bool kIsNarrow, int kRows>
INLINE void expand_tile(const Update& update, int g, int first_row) {
  constexpr int kPairWords = (kIsNarrow ? 1 : 2) * kGroup;
  const int rank = update.weights.rank;
  const uint32_t* pair = update.weights.words + size_t(g) * (rank / 2) * kPairWords;
  F32 sums[kRows][kGroupVectors] = {};
  for (int j = 0; j < rank; j += 2, pair += kPairWords) {
    UNROLL for (int word = 0; word < kPairWords; word += kCacheLine / 4) {
      __builtin_prefetch(pair + kUpdatePrefetchWords + word);
    }
    UNROLL for (int v = 0; v < kGroupVectors; ++v) {
      const U32 words = load<U32>(pair + v * kLanes);
      const F32 first = F32(kIsNarrow ? words << 16 : words);
      const F32 second =
          F32(kIsNarrow ? words & 0xffff0000 : load<U32>(pair + kGroup + v * kLanes));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float* x = update.x[first_row + r] + j;
        sums[r][v] =
            multiply_add(second, splat(x[1]), multiply_add(first, splat(x[0]), sums[r][v]));
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    float* out = update.out[update.picks[first_row + r]] + g * kGroup;
    UNROLL for (int v = 0; v < kGroupVectors; ++v) {
      store(out + v * kLanes, load<F32>(out + v * kLanes) + sums[r][v]);
    }
  }
}

template <bool kIsNarrow>
void expand_groups(const Update& update, int first_group, int end_group) {
  for (int row = 0; row < update.x.count; row += kUpdateRows) {
    with_constant<1, kUpdateRows>(min(update.x.count - row, kUpdateRows), [&]<int kRows> {
      for (int g = first_group; g < end_group; ++g) expand_tile<kIsNarrow, kRows>(update, g, row);
    });
  }
}

void expand(Workspace& workspace, std::span<const Update> updates) {
  const int parts = workspace.pool.size();
  workspace.pool.run(int(updates.size()) * parts, [&](int task) {
    const Update& update = updates[task % updates.size()];
    const int64_t groups = ceil_div(update.out.width, kGroup), part = task / updates.size();
    const auto run = update.weights.is_narrow ? expand_groups<true> : expand_groups<false>;
    run(update, int(groups * part / parts), int(groups * (part + 1) / parts));
  });
}

}  // namespace
}  // namespace tokenmill
