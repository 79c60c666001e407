// Implements sparse attention's indexer, which has one key for each group of tokens, and selects
// the groups that a token attends to.
#pragma once

#include <algorithm>
#include <bit>

#include "simd.h"

namespace tokenmill {
namespace {

constexpr int kGroupTile = 4;
constexpr int kGroupsInTask = 256;
constexpr int kSelectingRows = 32;  // this bounds the memory for scores

float* index_key(const KvLayer& index, const Span& span, int group) {
  const int token = group * index.compress_ratio;
  uint8_t* keys = index.keys(span.tables[index.table][token / kBlockTokens], 0);
  return reinterpret_cast<float*>(keys) +
         token % kBlockTokens / index.compress_ratio * round_up(index.head_dim, kPanel);
}

void store_index(Rows keys, std::span<const Span> spans, const KvLayer& index) {
  const int ratio = index.compress_ratio, dim = index.head_dim;
  for (const Span& span : spans) {
    for (int i = ratio - 1 - span.first_position % ratio; i < span.count; i += ratio) {
      float* to = index_key(index, span, (span.first_position + i) / ratio);
      std::fill(std::copy_n(keys[span.first_row + i], dim, to), to + round_up(dim, kPanel), 0.0f);
    }
  }
}

// A rank orders groups by score, and then the earlier first. Scores are never negative, so their
// bits have the same order.
INLINE uint64_t rank_of(float score, int group) {
  return uint64_t(std::bit_cast<uint32_t>(score)) << 32 | ~uint32_t(group);
}

// A group's score is the sum over the heads of ReLU(query * key).
void rank_groups(Rows queries, const Span& token, const KvLayer& index, int first, int end,
                 uint64_t* ranks) {
  const int dim = index.head_dim;
  for (int group = first; group < end; group += kGroupTile) {
    const float* keys[kGroupTile];
    float scores[kGroupTile] = {};
    UNROLL for (int g = 0; g < kGroupTile; ++g) {
      keys[g] = index_key(index, token, min(group + g, end - 1));
    }
    for (int head = 0; head < queries.width; head += dim) {
      F32 sums[kGroupTile] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const F32 query = first_lanes(load<F32>(queries[token.first_row] + head + d), dim - d, 0);
        UNROLL for (int g = 0; g < kGroupTile; ++g) {
          sums[g] = multiply_add(query, load<F32>(keys[g] + d), sums[g]);
        }
      }
      UNROLL for (int g = 0; g < kGroupTile; ++g) scores[g] += max(lane_sum(sums[g]), 0.0f);
    }
    for (int g = 0; g < min(kGroupTile, end - group); ++g) {
      ranks[group + g] = rank_of(scores[g], group + g);
    }
  }
}

void select_groups(Workspace& workspace, Rows queries, std::span<const Span> tokens,
                   const KvLayer& index, int top_k, int* selected) {
  const auto complete_groups = [&](const Span& token) {
    return (token.first_position + 1) / index.compress_ratio;
  };
  for (size_t first = 0; first < tokens.size(); first += kSelectingRows) {
    const auto batch = tokens.subspan(first, min<size_t>(kSelectingRows, tokens.size() - first));
    const int rows = int(batch.size());
    size_t most = 0;
    for (const Span& token : batch) most = max<size_t>(most, complete_groups(token));
    auto* ranks = static_cast<uint64_t*>(workspace.scratch(rows * most * sizeof(uint64_t)));
    // Rows that share keys follow each other, so they find them in the CPU cache.
    workspace.pool.run(rows * ceil_div(int(most), kGroupsInTask), [&](int task) {
      const int row = task % rows, group = task / rows * kGroupsInTask;
      rank_groups(queries, batch[row], index, group,
                  min(group + kGroupsInTask, complete_groups(batch[row])), ranks + row * most);
    });
    workspace.pool.run(rows, [&](int row) {
      const int count = complete_groups(batch[row]);
      uint64_t* row_ranks = ranks + row * most;
      int* to = selected + (first + row) * (top_k + 1);
      std::nth_element(row_ranks, row_ranks + top_k, row_ranks + count,
                       [](uint64_t a, uint64_t b) { return a > b; });
      for (int i = 0; i < top_k; ++i) to[i] = int(~uint32_t(row_ranks[i]));
      std::sort(to, to + top_k, [](int a, int b) { return a < b; });
      to[top_k] = count;
    });
  }
}

}  // namespace
}  // namespace tokenmill
