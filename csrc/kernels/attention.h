// Divides paged attention into tasks, and merges the results of a context's partitions.
#pragma once

#include <algorithm>
#include <vector>

#include "attention_floats.h"
#include "attention_integers.h"

namespace tokenmill {
namespace {

// The query heads that share a KV head, over consecutive tokens, are the rows of one small product.
// A query group is as many of those rows as go through a partition while it is in the CPU cache.
constexpr int kQueryGroupRows = 48;
// A long context's partitions are separate tasks. These two bound the memory for partial results.
constexpr int kMaxRowsToSplit = 16;
constexpr size_t kMaxPartials = 16384;
constexpr int kMinPartitionsToSplit = 4;

struct QueryGroup {
  const Span* span;
  int head, first, rows;  // `first` counts the span's rows: token * heads per group + head in group
  int first_partition, partitions;
  size_t first_partial;  // used if its partitions are separate tasks
};

struct AttentionTask {
  int group;
  int partition;  // counted from the query group's first; -1 for all of them
};

INLINE void merge(Partial& into, Partial& next, int head_dim) {
  const F32 share = exp(-abs(splat(into.peak - next.peak)));
  const bool is_higher = next.peak > into.peak;
  const F32 old_share = is_higher ? share : splat(1), new_share = is_higher ? splat(1) : share;
  into.peak = max(into.peak, next.peak);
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
        heads_per_kv_(queries.width / cache.head_dim / cache.heads),
        partial_bytes_(Partial::bytes(cache.value_dim())) {}

  void run(Workspace& workspace, std::span<const Span> spans) {
    const size_t partial_count = plan(spans, workspace.pool.size());
    const size_t query_bytes =
        is_integer(T) ? queries_.count * query_heads() * RoundedQuery::bytes(cache_.head_dim) : 0;
    auto* scratch =
        static_cast<uint8_t*>(workspace.scratch(partial_count * partial_bytes_ + query_bytes));
    const Partials partials{scratch, partial_bytes_};
    rounded_queries_ = scratch + partial_count * partial_bytes_;
    if constexpr (is_integer(T)) {
      for_rows(workspace, queries_.count, 4 * queries_.width, [&](int token) {
        for (int head = 0; head < query_heads(); ++head) {
          round_query(queries_[token] + head * cache_.head_dim, cache_.head_dim, scoring_.scale,
                      *rounded_query(token, head));
        }
      });
    }
    workspace.pool.run(int(tasks_.size()), [&](int index) {
      const AttentionTask task = tasks_[index];
      const AttentionTask next = tasks_[min(index + 1, int(tasks_.size()) - 1)];
      const QueryGroup& group = groups_[task.group];
      if (task.partition < 0) return attend_whole(group, next);
      Query queries[kQueryGroupRows];
      find_queries(group, queries);
      attend_partition(group, queries, task.partition, groups_[next.group], max(next.partition, 0),
                       partials.from(group.first_partial + size_t(task.partition) * group.rows));
    });
    if (split_.empty()) return;
    const int floats_each = int(partial_count / split_.size()) * cache_.head_dim;
    for_rows(workspace, int(split_.size()), floats_each, [&](int index) {
      const QueryGroup& group = *split_[index];
      const Partials merged = partials.from(group.first_partial);
      Query queries[kMaxRowsToSplit];
      find_queries(group, queries);
      for (int s = 1; s < group.partitions; ++s) {
        merge_partition(group, queries, s, merged, merged.from(size_t(s) * group.rows));
      }
      write(group, merged);
    });
  }

 private:
  int query_heads() const { return heads_per_kv_ * cache_.heads; }

  RoundedQuery* rounded_query(int token, int head) const {
    const size_t index = is_integer(T) ? size_t(head) * queries_.count + token : 0;
    return reinterpret_cast<RoundedQuery*>(rounded_queries_ +
                                           index * RoundedQuery::bytes(cache_.head_dim));
  }

  // Finds a group's queries, with the keys that each sees in the group's first partition.
  void find_queries(const QueryGroup& group, Query* queries) const {
    const int start = group.first_partition * kPartition;
    for (int row = 0; row < group.rows; ++row) {
      const int token = group.span->first_row + (group.first + row) / heads_per_kv_;
      queries[row] = {locate(queries_, cache_.head_dim, group, row),
                      rounded_query(token, query_head(group, row)),
                      {cache_.first_visible(position(group, row)) - start,
                       last_visible(group, row) + 1 - start}};
    }
  }

  int position(const QueryGroup& group, int row) const {
    return group.span->first_position + (group.first + row) / heads_per_kv_;
  }

  int last_visible(const QueryGroup& group, int row) const {
    return cache_.last_visible(position(group, row), group.span->visible_end);
  }

  int query_head(const QueryGroup& group, int row) const {
    return group.head * heads_per_kv_ + (group.first + row) % heads_per_kv_;
  }

  float* locate(const Rows& tensor, int dim, const QueryGroup& group, int row) const {
    const int token = (group.first + row) / heads_per_kv_;
    return tensor[group.span->first_row + token] + query_head(group, row) * dim;
  }

  // Returns the number of partial results that the split query groups need.
  size_t plan(std::span<const Span> spans, int threads) {
    size_t work = 0, partials = 0;
    for (const Span& span : spans) {
      for (int head = 0; head < cache_.heads; ++head) {
        for (int first = 0; first < span.count * heads_per_kv_; first += kQueryGroupRows) {
          QueryGroup group{
              &span, head, first, min(kQueryGroupRows, span.count * heads_per_kv_ - first),
              0,     0,    0};
          group.first_partition = cache_.first_visible(position(group, 0)) / kPartition;
          group.partitions =
              last_visible(group, group.rows - 1) / kPartition + 1 - group.first_partition;
          work += size_t(group.rows) * group.partitions;
          groups_.push_back(group);
        }
      }
    }
    for (int index = 0; index < int(groups_.size()); ++index) {
      QueryGroup& group = groups_[index];
      const size_t share = size_t(group.rows) * group.partitions;
      const bool is_long = group.partitions >= kMinPartitionsToSplit && work <= kMaxPartials;
      if (threads == 1 || group.partitions == 1 || group.rows > kMaxRowsToSplit ||
          (share * 8 * threads < work && !is_long)) {
        tasks_.push_back({index, -1});
        continue;
      }
      group.first_partial = partials;
      partials += share;
      split_.push_back(&group);
      for (int s = 0; s < group.partitions; ++s) tasks_.push_back({index, s});
    }
    if (split_.empty()) return 0;
    // A block's heads lie side by side, so memory is read in longer runs if they follow each other.
    std::ranges::stable_sort(tasks_, {}, [&](AttentionTask task) {
      return std::pair(groups_[task.group].span, task.partition);
    });
    return partials;
  }

  void find_blocks(const QueryGroup& group, int partition, const uint8_t** keys) const {
    const int first = cache_.first_visible(position(group, 0)) / kBlockTokens;
    const int last = last_visible(group, group.rows - 1) / kBlockTokens;
    for (int b = 0; b < kPartitionBlocks; ++b) {
      const int index =
          min(max((group.first_partition + partition) * kPartitionBlocks + b, first), last);
      keys[b] = cache_.keys(group.span->tables[cache_.table][index], group.head);
    }
  }

  // Copies the groups of tokens that a sparse query has selected into blocks of this thread's own.
  void gather_blocks(const QueryGroup& group, int partition, const uint8_t** keys) const {
    const Span& span = *group.span;
    const size_t bytes = cache_.head_bytes();
    thread_local std::vector<uint8_t> gathered;
    gathered.resize(kPartitionBlocks * bytes);
    for (int b = 0; b < kPartitionBlocks; ++b) keys[b] = &gathered[b * bytes];
    const int first = partition * kPartition,
              count = min(span.first_position + 1 - first, kPartition);
    with_constant<1, 4>(__builtin_ctz(span.group_size), [&]<int kShift> {
      for (int i = 0; i < count; i += 1 << kShift) {
        const int token = span.groups[(first + i) >> kShift] << kShift;
        const uint8_t* from =
            cache_.keys(span.tables[cache_.table][token / kBlockTokens], group.head);
        copy_tokens<T, 1 << kShift>(from, token % kBlockTokens, &gathered[i / kBlockTokens * bytes],
                                    i % kBlockTokens, cache_.head_dim);
      }
    });
  }

  void find_values(Partition& partition) const {
    for (int b = 0; b < kPartitionBlocks; ++b)
      partition.values[b] = partition.keys[b] + partition.half_bytes;
    if (!cache_.latent_dim) return;
    thread_local std::vector<uint8_t> transposed;
    transposed.resize(kPartitionBlocks * partition.half_bytes);
    for (int b = 0; b < kPartitionBlocks; ++b) {
      uint8_t* values = transposed.data() + b * partition.half_bytes;
      const bool repeats = b && partition.keys[b] == partition.keys[b - 1];
      if (!repeats)
        keys_as_values<T>(partition.keys[b], cache_.head_dim, cache_.latent_dim, values);
      partition.values[b] = repeats ? partition.values[b - 1] : values;
    }
  }

  void attend_partition(const QueryGroup& group, const Query* queries, int index,
                        const QueryGroup& next, int next_index, Partials partials) const {
    Partition partition;
    partition.half_bytes = cache_.half_bytes();
    partition.head_dim = cache_.head_dim;
    partition.value_dim = cache_.value_dim();
    if (group.span->groups) {
      gather_blocks(group, index, partition.keys);
      std::copy_n(partition.keys, kPartitionBlocks, partition.upcoming);
    } else {
      find_blocks(group, index, partition.keys);
      find_blocks(next, next_index, partition.upcoming);
    }
    find_values(partition);
    for (int first = 0; first < group.rows; first += kQueryTile) {
      const int rows = min(kQueryTile, group.rows - first);
      Query tile[kQueryTile];
      for (int r = 0; r < rows; ++r) {
        tile[r] = queries[first + r];
        tile[r].visible = tile[r].visible.in_partition(index);
      }
      // The queries are in order of position. Only keys that one of them sees are initialized.
      const KeyRange keys{max(tile[0].visible.begin, 0),
                          min(tile[rows - 1].visible.end, kPartition)};
      if (keys.begin >= keys.end) continue;
      if (first && rows == kQueryTile) {  // the first tile has fetched the next partition
        attend_tile<T, kQueryTile, false>(partition, tile, keys, scoring_, partials.from(first));
        continue;
      }
      with_constant<1, kQueryTile>(rows, [&]<int kRows> {
        attend_tile<T, kRows, true>(partition, tile, keys, scoring_, partials.from(first));
      });
    }
  }

  void merge_partition(const QueryGroup& group, const Query* queries, int index, Partials merged,
                       Partials next) const {
    for (int r = 0; r < group.rows; ++r) {
      const KeyRange keys = queries[r].visible.in_partition(index);
      if (keys.end <= 0) continue;
      if (keys.begin < 0) {
        merge(merged[r], next[r], cache_.value_dim());
      } else {  // its window starts here
        std::memcpy(&merged[r], &next[r], partial_bytes_);
      }
    }
  }

  void attend_whole(const QueryGroup& group, AttentionTask next) const {
    Partial storage[2][kQueryGroupRows * (1 + kMaxHeadDim * sizeof(float) / sizeof(Partial))];
    const Partials merged{reinterpret_cast<uint8_t*>(storage[0]), partial_bytes_};
    const Partials latest{reinterpret_cast<uint8_t*>(storage[1]), partial_bytes_};
    Query queries[kQueryGroupRows];
    find_queries(group, queries);
    for (int s = 0; s < group.partitions; ++s) {
      const bool last = s + 1 == group.partitions;
      attend_partition(group, queries, s, last ? groups_[next.group] : group,
                       last ? max(next.partition, 0) : s + 1, s == 0 ? merged : latest);
      if (s > 0) merge_partition(group, queries, s, merged, latest);
    }
    write(group, merged);
  }

  void write(const QueryGroup& group, Partials merged) const {
    for (int r = 0; r < group.rows; ++r) {
      float* to = locate(out_, cache_.value_dim(), group, r);
      float total = merged[r].total;
      if (scoring_.sinks) {
        total += exp(splat(scoring_.sinks[query_head(group, r)] - merged[r].peak))[0];
      }
      const float *sums = merged[r].sums(), inverse = 1 / total;
      for (int d = 0; d < cache_.value_dim(); ++d) to[d] = sums[d] * inverse;
    }
  }

  const Rows queries_, out_;
  const KvLayer& cache_;
  const Scoring scoring_;
  const int heads_per_kv_;
  const size_t partial_bytes_;
  uint8_t* rounded_queries_ = nullptr;
  std::vector<QueryGroup> groups_;
  std::vector<AttentionTask> tasks_;
  std::vector<const QueryGroup*> split_;
};

void attend(Workspace& workspace, Rows queries, std::span<const Span> spans, const KvLayer& cache,
            Scoring scoring, Rows out) {
  with_kv_type(cache.type,
               [&]<KvType T> { Attention<T>(queries, cache, scoring, out).run(workspace, spans); });
}

}  // namespace
}  // namespace tokenmill
