// Attention over the paged cache: shares the work out, and merges the stretches.
#pragma once

#include <vector>

#include "attention_tile.h"

namespace tokenmill {
namespace {

// The query heads that share a KV head, over consecutive tokens, are the rows of one small product.
// A bundle is as many of those rows as go through a stretch together while it is in cache.
constexpr int kBundleRows = 48;
constexpr int kMostRowsToSplit = 16;  // bounds the memory for partial results

struct Bundle {
  const Span* span;
  int head, first, rows;  // `first` counts the span's rows: token * heads per group + head in group
  int first_stretch, stretches;
  size_t first_partial;  // where its stretches are tasks of their own
};

struct AttentionTask {
  int bundle;
  int stretch;  // counted from the bundle's first; -1 for all of them
};

INLINE void merge(Partial& into, Partial& next, int head_dim) {
  const float peak = max(into.peak, next.peak);
  const F32 old_share = exp(splat(into.peak - peak)), new_share = exp(splat(next.peak - peak));
  into.peak = peak;
  into.total = into.total * old_share[0] + next.total * new_share[0];
  for (int d = 0; d < head_dim; d += kLanes) {
    const F32 kept = load<F32>(into.sums() + d) * old_share;
    store(into.sums() + d, multiply_add(load<F32>(next.sums() + d), new_share, kept));
  }
}

template <KvType T>
class Attention {
 public:
  Attention(Rows queries, const KvLayer& cache, Scoring scoring, Rows out)
      : queries_(queries),
        out_(out),
        cache_(cache),
        scoring_(scoring),
        group_(queries.width / cache.head_dim / cache.heads),
        partial_bytes_(Partial::bytes(cache.value_dim())) {}

  void run(Workspace& workspace, std::span<const Span> spans) {
    const size_t partial_count = plan(spans, workspace.pool.size());
    const Partials partials{
        static_cast<uint8_t*>(workspace.scratch(partial_count * partial_bytes_)), partial_bytes_};
    workspace.pool.run(int(tasks_.size()), [&](int index) {
      const AttentionTask task = tasks_[index];
      const AttentionTask next = tasks_[min(index + 1, int(tasks_.size()) - 1)];
      const Bundle& bundle = bundles_[task.bundle];
      if (task.stretch < 0) return attend_whole(bundle, next);
      attend_stretch(bundle, task.stretch, bundles_[next.bundle], max(next.stretch, 0),
                     partials.from(bundle.first_partial + size_t(task.stretch) * bundle.rows));
    });
    if (split_.empty()) return;
    const int floats_each = int(partial_count / split_.size()) * cache_.head_dim;
    for_rows(workspace, int(split_.size()), floats_each, [&](int index) {
      const Bundle& bundle = *split_[index];
      const Partials merged = partials.from(bundle.first_partial);
      for (int s = 1; s < bundle.stretches; ++s) {
        merge_stretch(bundle, s, merged, merged.from(size_t(s) * bundle.rows));
      }
      write(bundle, merged);
    });
  }

 private:
  int position(const Bundle& bundle, int row) const {
    return bundle.span->first_position + (bundle.first + row) / group_;
  }

  int last_visible(const Bundle& bundle, int row) const {
    return max(position(bundle, row), bundle.span->sees_until - 1);
  }

  int query_head(const Bundle& bundle, int row) const {
    return bundle.head * group_ + (bundle.first + row) % group_;
  }

  float* locate(const Rows& tensor, int dim, const Bundle& bundle, int row) const {
    const int token = (bundle.first + row) / group_;
    return tensor[bundle.span->first_row + token] + query_head(bundle, row) * dim;
  }

  KeyRange visible(const Bundle& bundle, int row, int stretch) const {
    const int own = position(bundle, row), start = (bundle.first_stretch + stretch) * kStretch;
    return {cache_.first_visible(own) - start, last_visible(bundle, row) + 1 - start};
  }

  // Returns the number of partial results that the split bundles need.
  size_t plan(std::span<const Span> spans, int threads) {
    size_t work = 0, partials = 0;
    for (const Span& span : spans) {
      for (int head = 0; head < cache_.heads; ++head) {
        for (int first = 0; first < span.count * group_; first += kBundleRows) {
          Bundle bundle{&span, head, first, min(kBundleRows, span.count * group_ - first), 0, 0, 0};
          bundle.first_stretch = cache_.first_visible(position(bundle, 0)) / kStretch;
          bundle.stretches =
              last_visible(bundle, bundle.rows - 1) / kStretch + 1 - bundle.first_stretch;
          work += size_t(bundle.rows) * bundle.stretches;
          bundles_.push_back(bundle);
        }
      }
    }
    for (int index = 0; index < int(bundles_.size()); ++index) {
      Bundle& bundle = bundles_[index];
      const size_t share = size_t(bundle.rows) * bundle.stretches;
      if (threads == 1 || bundle.stretches == 1 || bundle.rows > kMostRowsToSplit ||
          share * 8 * threads < work) {
        tasks_.push_back({index, -1});
        continue;
      }
      bundle.first_partial = partials;
      partials += share;
      split_.push_back(&bundle);
      for (int s = 0; s < bundle.stretches; ++s) tasks_.push_back({index, s});
    }
    return partials;
  }

  void find_blocks(const Bundle& bundle, int stretch, const uint8_t** keys) const {
    const int first = cache_.first_visible(position(bundle, 0)) / kBlockTokens;
    const int last = last_visible(bundle, bundle.rows - 1) / kBlockTokens;
    for (int b = 0; b < kStretchBlocks; ++b) {
      const int index =
          min(max((bundle.first_stretch + stretch) * kStretchBlocks + b, first), last);
      keys[b] = cache_.keys(bundle.span->tables[cache_.table][index], bundle.head);
    }
  }

  void find_values(Stretch& stretch) const {
    for (int b = 0; b < kStretchBlocks; ++b)
      stretch.values[b] = stretch.keys[b] + stretch.half_bytes;
    if (!cache_.latent_dim) return;
    thread_local std::vector<uint8_t> transposed;
    transposed.resize(kStretchBlocks * stretch.half_bytes);
    for (int b = 0; b < kStretchBlocks; ++b) {
      uint8_t* values = transposed.data() + b * stretch.half_bytes;
      const bool repeats = b && stretch.keys[b] == stretch.keys[b - 1];
      if (!repeats) keys_as_values<T>(stretch.keys[b], cache_.head_dim, cache_.latent_dim, values);
      stretch.values[b] = repeats ? stretch.values[b - 1] : values;
    }
  }

  void attend_stretch(const Bundle& bundle, int index, const Bundle& next, int next_index,
                      Partials partials) const {
    Stretch stretch;
    stretch.half_bytes = cache_.half_bytes();
    stretch.head_dim = cache_.head_dim;
    stretch.value_dim = cache_.value_dim();
    find_blocks(bundle, index, stretch.keys);
    find_values(stretch);
    find_blocks(next, next_index, stretch.upcoming);
    for (int first = 0; first < bundle.rows; first += kQueryTile) {
      const int rows = min(kQueryTile, bundle.rows - first);
      Query tile[kQueryTile];
      for (int r = 0; r < rows; ++r) {
        tile[r] = {locate(queries_, cache_.head_dim, bundle, first + r),
                   visible(bundle, first + r, index)};
      }
      if (first && rows == kQueryTile) {  // the first tile has fetched the next stretch
        attend_tile<T, kQueryTile, false>(stretch, tile, scoring_, partials.from(first));
        continue;
      }
      with_constant<1, kQueryTile>(rows, [&]<int kRows> {
        attend_tile<T, kRows, true>(stretch, tile, scoring_, partials.from(first));
      });
    }
  }

  void merge_stretch(const Bundle& bundle, int index, Partials merged, Partials next) const {
    for (int r = 0; r < bundle.rows; ++r) {
      const KeyRange keys = visible(bundle, r, index);
      if (keys.end <= 0) continue;
      if (keys.begin < 0) {
        merge(merged[r], next[r], cache_.value_dim());
      } else {  // its window starts here
        std::memcpy(&merged[r], &next[r], partial_bytes_);
      }
    }
  }

  void attend_whole(const Bundle& bundle, AttentionTask next) const {
    Partial storage[2][kBundleRows * (1 + kMaxHeadDim * sizeof(float) / sizeof(Partial))];
    const Partials merged{reinterpret_cast<uint8_t*>(storage[0]), partial_bytes_};
    const Partials latest{reinterpret_cast<uint8_t*>(storage[1]), partial_bytes_};
    for (int s = 0; s < bundle.stretches; ++s) {
      const bool last = s + 1 == bundle.stretches;
      attend_stretch(bundle, s, last ? bundles_[next.bundle] : bundle,
                     last ? max(next.stretch, 0) : s + 1, s == 0 ? merged : latest);
      if (s > 0) merge_stretch(bundle, s, merged, latest);
    }
    write(bundle, merged);
  }

  void write(const Bundle& bundle, Partials merged) const {
    for (int r = 0; r < bundle.rows; ++r) {
      float* to = locate(out_, cache_.value_dim(), bundle, r);
      float total = merged[r].total;
      if (scoring_.sinks) {
        total += exp(splat(scoring_.sinks[query_head(bundle, r)] - merged[r].peak))[0];
      }
      const float *sums = merged[r].sums(), inverse = 1 / total;
      for (int d = 0; d < cache_.value_dim(); ++d) to[d] = sums[d] * inverse;
    }
  }

  const Rows queries_, out_;
  const KvLayer& cache_;
  const Scoring scoring_;
  const int group_;
  const size_t partial_bytes_;
  std::vector<Bundle> bundles_;
  std::vector<AttentionTask> tasks_;
  std::vector<const Bundle*> split_;
};

void attend(Workspace& workspace, Rows queries, std::span<const Span> spans, const KvLayer& cache,
            Scoring scoring, Rows out) {
  with_kv_type(cache.type,
               [&]<KvType T> { Attention<T>(queries, cache, scoring, out).run(workspace, spans); });
}

}  // namespace
}  // namespace tokenmill
