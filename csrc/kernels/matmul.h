// Multiplies matrices. Every output sums its groups in order, and each group's products in order,
// whatever the tile's size and whichever thread runs it: that is what makes results repeatable.
#pragma once

#include <algorithm>
#include <vector>

#include "groups.h"

namespace tokenmill {
namespace {

// A task multiplies up to kTaskPanels panels by kBlockRows rows at a time: 16 KB of running totals,
// which stay in L1 beside one group of inputs.
constexpr int kTaskPanels = 4;
constexpr int kBlockRows = 64;
constexpr int kPrefetchBytes = 1536;
// Panels that are one vector wide go in pairs, or each product would wait for a separate load.
constexpr bool kPairsPanels = kPanelVectors == 1;

using Totals = F32[kPanelVectors];

// Multiplies one register tile: one group of weights from each of kPanels panels, times kRows rows.
// The panels' totals are `stride` apart.
template <Format F, int kRows, int kPanels, class Group>
INLINE void multiply_tile(const Group (&groups)[kPanels], const InputGroup<F>* inputs,
                          Totals* totals, int stride) {
  using Dot = DotOf<F>;
  using Sum = typename Dot::Sum;
  constexpr Layout kLayout = layout_of(F);
  constexpr int kSteps = Dot::kSteps / kLayout.parts, kVectors = kPanels * kPanelVectors;

  UNROLL for (int part = 0; part < kLayout.parts; ++part) {
    Sum sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (Sum& sum : sums[r]) {
        sum = Sum{};
        if constexpr (kLayout.quantized) sum += inputs[r].starts[part];
      }
    }
    UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      U32 weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
          groups[v / kPanelVectors].operand(step, v % kPanelVectors);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 input = U32{} + load<uint32_t>(inputs[r].values + step * (kGroup / Dot::kSteps));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Dot::step(sums[r][v], weights[v], input);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int panel = v / kPanelVectors, vector = v % kPanelVectors;
      Totals* const to = totals + panel * stride;
      if constexpr (kLayout.quantized) {
        const F32 scale = groups[panel].scale(part, vector), middle = groups[panel].middle(vector);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const F32 sum = Dot::finish(sums[r][v], inputs[r].scale, inputs[r].rounder);
          F32 total = multiply_add(sum, scale, to[r][vector]);
          if (kLayout.has_min) total = multiply_add(middle, splat(inputs[r].sum), total);
          to[r][vector] = total;
        }
      } else {
        UNROLL for (int r = 0; r < kRows; ++r) to[r][vector] += sums[r][v];
      }
    }
  }
}

template <Format F, int kPanels>
__attribute__((noinline)) void multiply_rows(const DecodedGroup<F> (&groups)[kPanels],
                                             const InputGroup<F>* inputs, int rows,
                                             Totals* totals) {
  constexpr int kTile = DotOf<F>::kTileRows;
  const int stride = rows;
  for (; rows >= kTile; rows -= kTile, inputs += kTile, totals += kTile) {
    multiply_tile<F, kTile>(groups, inputs, totals, stride);
    asm volatile("" ::: "memory");  // or the compiler copies the whole group to the stack first
  }
  if (rows == 0) return;
  with_constant<1, kTile - 1>(
      rows, [&]<int kRows> { multiply_tile<F, kRows>(groups, inputs, totals, stride); });
}

// Holds up to kBlockRows rows of input, as [group][row].
template <Format F>
struct InputBlock {
  InputGroup<F>* groups;
  int first_row, rows;

  InputBlock(InputGroup<F>* all, const Projection& projection, int index)
      : groups(all + size_t(index) * kBlockRows * ceil_div(projection.x.width, kGroup)),
        first_row(index * kBlockRows),
        rows(min(kBlockRows, projection.out.count - first_row)) {}
};

template <Format F>
void prepare_row(const Projection& projection, int row, InputGroup<F>* all) {
  const Rows& x = projection.x;
  const float* from = x[projection.picks ? projection.picks[row] : row];
  const InputBlock<F> block(all, projection, row / kBlockRows);
  InputGroup<F>* to = block.groups + row % kBlockRows;
  for (int first = 0; first < x.width; first += kGroup, to += block.rows) {
    GroupValues values;
    UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      const int column = first + v * kLanes;
      values[v] = first_lanes(load<F32>(from + column), x.width - column, 0);
    }
    to->assign(values);
  }
}

// kRows is the block's row count where one tile covers it, and 0 for more.
template <Format F, int kRows>
void multiply_panels(const Projection& projection, int first_panel, int panels,
                     const InputBlock<F>& block) {
  constexpr int kGroupBytes = layout_of(F).group_bytes();
  const int rows = kRows ? kRows : block.rows;
  const int groups = ceil_div(projection.matrix.inputs, kGroup);
  const size_t panel_bytes = projection.matrix.panel_bytes();
  const uint8_t* weights = projection.matrix.panel(first_panel);
  float* const out = projection.out[block.first_row] + first_panel * kPanel;
  const size_t out_stride = projection.out.stride;
  const float* const bias = projection.bias ? projection.bias + first_panel * kPanel : nullptr;

  Totals totals[kTaskPanels * (kRows ? kRows : kBlockRows)];
  std::memset(totals, 0, panels * rows * sizeof(Totals));
  for (int g = 0; g < groups; ++g) {
    const InputGroup<F>* inputs = block.groups + g * rows;
    // Near its end, a panel's stream moves on to the panel that follows it in the next task.
    const bool ending = layout_of(F).group_offset(g) + kPrefetchBytes >= panel_bytes;
    const size_t ahead = kPrefetchBytes + (ending ? (panels - 1) * panel_bytes : 0);
    for (int p = 0; p < panels; ++p) {
      const PackedGroup<F> group(weights + p * panel_bytes, g);
      UNROLL for (int line = 0; line < kGroupBytes; line += kCacheLine) {
        __builtin_prefetch(group.data + ahead + line);
      }
      // Many rows of output outgrow the cache, and would each be waited for at the end.
      for (int r = g; !kRows && r < rows; r += groups) {
        __builtin_prefetch(out + r * out_stride + p * kPanel, 1, 2);
      }
      if constexpr (kRows > 0) {
        const PackedGroup<F> alone[] = {group};
        multiply_tile<F, kRows>(alone, inputs, totals + p * rows, rows);
      } else if (kPairsPanels && p % 2) {
        const PackedGroup<F> before(weights + (p - 1) * panel_bytes, g);
        const DecodedGroup<F> pair[] = {DecodedGroup<F>(before), DecodedGroup<F>(group)};
        multiply_rows(pair, inputs, rows, totals + (p - 1) * rows);
      } else if (!kPairsPanels || p + 1 == panels) {
        const DecodedGroup<F> alone[] = {DecodedGroup<F>(group)};
        multiply_rows(alone, inputs, rows, totals + p * rows);
      }
    }
  }

  for (int r = 0; r < rows; ++r) {
    for (int p = 0; p < panels; ++p) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const int column = p * kPanel + v * kLanes;
        F32 total = totals[p * rows + r][v];
        if (bias) total += load<F32>(bias + column);
        store(out + r * out_stride + column, total);
      }
    }
  }
}

// Holds a projection's position among the panels, the input rows and the input groups of one pass.
struct Job {
  const Projection* projection;
  int64_t first_panel, first_row;
  size_t first_group;
};

// Returns the last job whose `first` is at most `index`.
INLINE const Job* job_at(const std::vector<Job>& jobs, int64_t Job::* first, int64_t index) {
  return &*(std::ranges::upper_bound(jobs, index, {}, first) - 1);
}

template <Format F>
void linear_in(Workspace& workspace, std::span<const Projection> projections) {
  std::vector<Job> jobs, inputs;  // the latter without those that share their neighbour's input
  int64_t all_panels = 0, all_rows = 0;
  size_t all_groups = 0;
  for (const Projection& projection : projections) {
    if (projection.matrix.format != F) continue;
    const Projection* last = jobs.empty() ? nullptr : jobs.back().projection;
    if (!last || last->x.data != projection.x.data || last->picks != projection.picks) {
      inputs.push_back({&projection, 0, all_rows, all_groups});
      all_rows += projection.out.count;
      all_groups += size_t(projection.out.count) * ceil_div(projection.x.width, kGroup);
    }
    jobs.push_back({&projection, all_panels, 0, inputs.back().first_group});
    all_panels += projection.matrix.panels();
  }
  auto* groups = static_cast<InputGroup<F>*>(workspace.scratch(sizeof(InputGroup<F>) * all_groups));
  for_rows(workspace, int(all_rows), jobs[0].projection->x.width, [&](int row) {
    const Job& input = *job_at(inputs, &Job::first_row, row);
    prepare_row<F>(*input.projection, int(row - input.first_row), groups + input.first_group);
  });

  // Every thread starts with the same number of tasks and, within one, the same number of panels.
  const int threads = workspace.pool.size();
  const int tasks = threads * max(ceil_div(int(all_panels), kTaskPanels * threads), 4);
  workspace.pool.run(tasks, [&](int task) {
    const int64_t end = all_panels * (task + 1) / tasks;
    int64_t next = all_panels * task / tasks;
    for (const Job* job = job_at(jobs, &Job::first_panel, next); next < end; ++job) {
      const Projection& projection = *job->projection;
      const int first = int(next - job->first_panel);
      const int panels = min(int(end - next), projection.matrix.panels() - first);
      for (int index = 0; index * kBlockRows < projection.out.count; ++index) {
        const InputBlock<F> block(groups + job->first_group, projection, index);
        constexpr int kTile = min(DotOf<F>::kTileRows, 4);
        with_constant<0, kTile>(block.rows <= kTile ? block.rows : 0, [&]<int kRows> {
          multiply_panels<F, kRows>(projection, first, panels, block);
        });
      }
      next += panels;
    }
  });
}

// Matrices of one format share a pass.
void linear(Workspace& workspace, std::span<const Projection> projections) {
  bool is_done[kFormats] = {};
  for (const Projection& projection : projections) {
    if (std::exchange(is_done[int(projection.matrix.format)], true)) continue;
    with_format(projection.matrix.format, [&]<Format F> { linear_in<F>(workspace, projections); });
  }
}

// Reads rows out of a packed matrix, so that a tied head and embedding are held once.
void embed(Workspace& workspace, const Matrix& table, const int* tokens, Rows out) {
  with_format(table.format, [&]<Format F> {
    for_rows(workspace, out.count, out.width, [&](int row) {
      const int output = tokens[row] % kPanel;
      for (int g = 0; g * kGroup < table.inputs; ++g) {
        const PackedGroup<F> group(table.panel(tokens[row] / kPanel), g);
        for (int i = 0; i < kGroup; ++i) {
          out[row][g * kGroup + i] = group.weights(i, output / kLanes)[output % kLanes];
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
