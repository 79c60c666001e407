// The second half of a low-rank update. Packed as a matrix, a rank of 16 would be half padding.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

template <bool kIsNarrow>
void expand_groups(const Update& update, int first_group, int end_group) {
  const int lines = update.weights.rank / (kIsNarrow ? 2 : 1);
  for (int g = first_group; g < end_group; ++g) {
    const uint32_t* group = update.weights.words + size_t(g) * lines * kGroup;
    for (int row = 0; row < update.x.count; ++row) {
      const float* x = update.x[row];
      F32 even[kGroupVectors] = {}, odd[kGroupVectors] = {};
      for (int j = 0; j < update.weights.rank; j += 2) {
        const uint32_t* line = group + (kIsNarrow ? j / 2 : j) * kGroup;
        UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          const U32 words = load<U32>(line + v * kLanes);
          const U32 first = kIsNarrow ? words << 16 : words;
          const U32 second = kIsNarrow ? words & 0xffff0000 : load<U32>(line + kGroup + v * kLanes);
          even[v] = multiply_add(F32(first), splat(x[j]), even[v]);
          odd[v] = multiply_add(F32(second), splat(x[j + 1]), odd[v]);
        }
      }
      float* out = update.out[update.picks[row]] + g * kGroup;
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        store(out + v * kLanes, load<F32>(out + v * kLanes) + (even[v] + odd[v]));
      }
    }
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
