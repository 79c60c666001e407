// Multiplies matrices. Every output sums its groups in order, and each group's products in order,
// whatever the tile's size and whichever thread runs it: that is what makes results repeatable.
#pragma once

#include <algorithm>
#include <vector>

#include "inputs.h"

namespace tokenmill {
namespace {

// A task multiplies up to kTaskPanels panels by kBlockRows rows at a time. Totals that each group
// adds to must fit the L1 cache.
constexpr int kTaskPanels = 4;
template <Format F>
constexpr int kBlockRows = kStretch<F> > 1          ? 256
                           : layout_of(F).quantized ? 64
                                                    : 72;
constexpr int kSmallTileRows = 4;
// Up to this many rows are one tile, which reads the weights as they are packed.
constexpr int kFewRows = kPanelVectors == 1 ? 8 : kSmallTileRows;
constexpr size_t kBandedBytes = 4 << 20;
constexpr int kMinBandRows = 48;
constexpr int kPrefetchBytes = 3072;
// Panels that are one vector wide go in pairs, or each product would wait for a separate load.
constexpr int kTilePanelsOfWeights = kPanelVectors == 1 ? 2 : 1;

// A tile has registers for its sums and, where they are plenty, as many for a stretch's totals.
template <Format F>
constexpr int kTileSums = !layout_of(F).quantized ? kAccumulators
                          : kPanelVectors == 1    ? kAccumulators / 2
                                                  : kAccumulators * 2 / 3;
template <Format F>
constexpr int kTileRows = min(8, kTileSums<F> / (kTilePanelsOfWeights * kPanelVectors));

using Totals = F32[kPanelVectors];

// Multiplies one register tile: `count` groups of a stretch from each of kPanels panels, times
// kRows rows. The panels' totals are `stride` apart. `before(g)` is called for each group.
template <Format F, int kRows, int kPanels, class Stretch>
INLINE void multiply_tile(const Stretch* stretches, int count, const InputStretch<F>* inputs,
                          Totals* totals, int stride, const auto& before) {
  using Dot = DotOf<F>;
  using Sum = typename Dot::Sum;
  constexpr Layout kLayout = layout_of(F);
  constexpr int kSteps = Dot::kSteps / kRuns<F>, kVectors = kPanels * kPanelVectors;
  // Calls visit(row, vector of the tile, its stretch, vector of the panel).
  const auto each = [&](const auto& visit) INLINED {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        visit(r, v, stretches[v / kPanelVectors], v % kPanelVectors);
      }
    }
  };
  const auto total = [&](int r, int v) -> F32& {
    return totals[v / kPanelVectors * stride + r][v % kPanelVectors];
  };

  // A nested format sums a stretch apart, and then applies the header's factor.
  F32 scaled[kRows][kVectors];
  each([&](int r, int v, const Stretch&, int)
           INLINED { scaled[r][v] = kLayout.nested || kStretch<F> == 1 ? F32{} : total(r, v); });
  if (count < 1) __builtin_unreachable();
  NO_UNROLL for (int g = 0; g < count; ++g) {
    before(g);
    UNROLL for (int run = 0; run < kRuns<F>; ++run) {
      Sum sums[kRows][kVectors];
      UNROLL for (int i = 0; i < kSteps; ++i) {
        // A line's nibbles are taken one after the other, so that it need not stay in a register.
        const int step =
            kSteps == kQuads && Dot::kSteps == kQuads ? i / 2 + i % 2 * 4 : run * kSteps + i;
        U32 weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          weights[v] = stretches[v / kPanelVectors].operand(g, step, v % kPanelVectors);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const auto& group = inputs[r].groups[g];
          const U32 input = U32{} + load<uint32_t>(group.values + step * (kGroup / Dot::kSteps));
          Sum start{};
          if constexpr (Dot::needs_start(kLayout)) start += group.starts[run];
          UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = Dot::step(i ? sums[r][v] : start, weights[v], input);
          }
        }
      }
      each([&](int r, int v, const Stretch& stretch, int vector) INLINED {
        F32& to = kStretch<F> > 1 ? scaled[r][v] : total(r, v);
        if constexpr (kLayout.quantized) {
          const auto& group = inputs[r].groups[g];
          to = Dot::add(to, sums[r][v], stretch.scale(g, run, vector), group.scale, group.rounder);
          if (kLayout.has_min && !kLayout.nested && run == 0) {
            to = multiply_add(stretch.minimum(g, vector), splat(group.sums[0]), to);
          }
        } else {
          to += sums[r][v];
        }
      });
    }
  }
  if constexpr (kLayout.nested) {
    I32 lows[kRows][kVectors] = {};
    UNROLL for (int pair = 0; pair < kMinimumPairs<F>; ++pair) {
      if (2 * pair >= count * kLayout.parts) break;
      each([&](int r, int v, const Stretch& stretch, int vector) INLINED {
        lows[r][v] = dot_words(lows[r][v], stretch.minimum_pair(pair, count, vector),
                               splat_pair(inputs[r].sums + 2 * pair));
      });
    }
    each([&](int r, int v, const Stretch& stretch, int vector) INLINED {
      const F32 unit = splat(inputs[r].unit), scale = stretch.header_scale(vector);
      F32 sum = total(r, v), in_units = scaled[r][v] * scale;
      if constexpr (!Dot::kSharesScale) sum = multiply_add(scaled[r][v], scale, sum);
      if constexpr (kLayout.has_min) {
        const F32 low = to_float(lows[r][v]), minimum = stretch.header_minimum(vector);
        in_units = Dot::kSharesScale ? multiply_add(low, minimum, in_units) : low * minimum;
      }
      total(r, v) = Dot::kSharesScale || kLayout.has_min ? multiply_add(in_units, unit, sum) : sum;
    });
  } else if constexpr (kStretch<F> > 1) {
    each([&](int r, int v, const Stretch&, int) INLINED { total(r, v) = scaled[r][v]; });
  }
}

// Says what is left to prefetch of each panel, and how many lines of it each group of a tile asks
// for. Spread so thinly, they are never waited for. A copy of this would stall every call.
struct Upcoming {
  const uint8_t *weights, *end;
  size_t panel_bytes;
  int lines;
};

template <Format F, int kPanels, class Stretch>
__attribute__((noinline)) void multiply_rows(const Stretch* stretches, int count,
                                             const InputStretch<F>* inputs, int rows,
                                             Totals* totals, Upcoming& next) {
  constexpr int kTile = kTileRows<F>, kLastTile = max(kTile, kSmallTileRows);
  const int stride = rows;
  const auto prefetch = [&](int g) INLINED {
    constexpr int kPiece = kStretch<F> > 1 ? kTile * sizeof(InputStretch<F>) / kStretch<F> : 0;
    const char* following = reinterpret_cast<const char*>(inputs + kTile) + g * kPiece;
    UNROLL for (int line = 0; line < kPiece; line += kCacheLine) {
      __builtin_prefetch(following + line);
    }
    if (next.weights >= next.end) return;
    for (int line = 0; line < next.lines; ++line, next.weights += kCacheLine) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        // Single groups are small enough to go straight to the L1 cache.
        __builtin_prefetch(next.weights + p * next.panel_bytes, 0, kStretch<F> == 1 ? 3 : 2);
      }
    }
  };
  const auto multiply = [&]<int kRows>() INLINED {
    multiply_tile<F, kRows, kPanels>(stretches, kStretch<F> == 1 ? 1 : count, inputs, totals,
                                     stride, prefetch);
  };
  for (; rows > kLastTile || rows == kTile; rows -= kTile, inputs += kTile, totals += kTile) {
    multiply.template operator()<kTile>();
    asm volatile("" ::: "memory");  // or the compiler copies the weights to the stack first
  }
  if (rows) with_constant<1, kLastTile>(rows, multiply);
}

template <Format F>
constexpr int stretches_of(int inputs) {
  return ceil_div(inputs, kStretch<F> * kGroup);
}

// Holds up to kBlockRows rows of input, as [stretch][row].
template <Format F>
struct InputBlock {
  InputStretch<F>* stretches;
  int first_row, rows, stride;

  InputBlock(InputStretch<F>* all, const Projection& projection, int index)
      : stretches(all + size_t(index) * kBlockRows<F> * stretches_of<F>(projection.x.width)),
        first_row(index * kBlockRows<F>),
        rows(min(kBlockRows<F>, projection.out.count - first_row)),
        stride(rows) {}

  InputBlock part(int first, int count) const {
    InputBlock part = *this;
    part.stretches += first;
    part.first_row += first;
    part.rows = count;
    return part;
  }
};

template <Format F>
void prepare_row(const Projection& projection, int row, InputStretch<F>* all) {
  const Rows& x = projection.x;
  const float* from = x[projection.picks ? projection.picks[row] : row];
  const InputBlock<F> block(all, projection, row / kBlockRows<F>);
  InputStretch<F>* to = block.stretches + row % kBlockRows<F>;
  for (int column = 0; column < x.width; column += kStretch<F> * kGroup, to += block.rows) {
    to->template assign<F>(from + column, x.width - column);
  }
}

// kRows is the block's row count where one tile covers it, and 0 for more.
template <Format F, int kRows>
void multiply_panels(const Projection& projection, int first_panel, int panels,
                     const InputBlock<F>& block) {
  constexpr int kBytes = PackedStretch<F>::kBytes;
  constexpr Format kAlike = first_alike<F>();
  const int rows = kRows ? kRows : block.rows;
  const int groups = ceil_div(projection.matrix.inputs, kGroup);
  const int stretches = ceil_div(groups, kStretch<F>);
  const size_t panel_bytes = projection.matrix.panel_bytes();
  const uint8_t* weights = projection.matrix.panel(first_panel);
  float* const out = projection.out[block.first_row] + first_panel * kPanel;
  const size_t out_stride = projection.out.stride;
  const float* const bias = projection.bias ? projection.bias + first_panel * kPanel : nullptr;

  // Returns where a panel's stream will be. At its end, it moves on to a panel of the next task.
  const auto locate = [&](int p, size_t offset) {
    return weights + (offset < panel_bytes ? p : p + panels - 1) * panel_bytes + offset;
  };
  const int tile_lines = ceil_div(kBytes, kCacheLine * kStretch<F> * ceil_div(rows, kTileRows<F>));
  // With few rows, the panels are prefetched a line each in turn, which memory serves fastest.
  int owed = 0;
  size_t ahead = max(kBytes, kPrefetchBytes);
  const auto prefetch = [&](int) INLINED {
    for (owed += kBytes / kStretch<F>; owed > 0; owed -= panels * kCacheLine, ahead += kCacheLine) {
      const uint8_t* next = locate(0, ahead);
      UNROLL for (int p = 0; p < kTaskPanels; ++p) {
        prefetch_stream(next + min(p, panels - 1) * panel_bytes);
      }
    }
  };

  Totals totals[kTaskPanels * (kRows ? kRows : kBlockRows<F>)];
  std::memset(totals, 0, panels * rows * sizeof(Totals));
  for (int s = 0; s < stretches; ++s) {
    const InputStretch<F>* inputs = block.stretches + s * block.stride;
    const int count = kStretch<F> == 1 ? 1 : min(kStretch<F>, groups - s * kStretch<F>);
    DecodedStretch<kAlike> decoded[kTilePanelsOfWeights];
    for (int p = 0; p < panels; ++p) {
      const PackedStretch<F> stretch(weights + p * panel_bytes, s);
      if constexpr (kRows > 0) {
        multiply_tile<F, kRows, 1>(&stretch, count, inputs, totals + p * rows, rows, prefetch);
      } else {
        // Many rows of output outgrow the cache, and would each be waited for at the end.
        for (int r = s; r < rows; r += stretches) {
          __builtin_prefetch(out + r * out_stride + p * kPanel, 1, 2);
        }
        const int place = p % kTilePanelsOfWeights;
        if constexpr (F != Format::f32) decoded[place].assign(stretch, count);
        Totals* const to = totals + (p - place) * rows;
        constexpr int kDistance = kStretch<F> == 1 ? kPrefetchBytes / 2 : kPrefetchBytes;
        const size_t later = size_t(s + max(kDistance / kBytes, 1)) * kBytes;
        const uint8_t* const upcoming = locate(p - place, later);
        Upcoming next{upcoming, upcoming + (block.first_row && F != Format::f32 ? 0 : kBytes),
                      panel_bytes, tile_lines};
        const auto multiply = [&]<int kPanels>() INLINED {
          if constexpr (F == Format::f32) {  // which needs no decoding
            const PackedStretch<F> packed[] = {{weights + (p - place) * panel_bytes, s}, stretch};
            multiply_rows<F, kPanels>(packed, count, inputs, rows, to, next);
          } else {
            multiply_rows<kAlike, kPanels>(decoded, count, inputs, rows, to, next);
          }
        };
        if (place + 1 == kTilePanelsOfWeights) {
          multiply.template operator()<kTilePanelsOfWeights>();
        } else if (p + 1 == panels) {
          multiply.template operator()<1>();
        }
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

// Holds a projection's position among the panels, the input rows and the input stretches of one
// pass.
struct Job {
  const Projection* projection;
  int64_t first_panel, first_row;
  size_t first_stretch;
};

// Returns the last job whose `first` is at most `index`.
INLINE const Job* job_at(const std::vector<Job>& jobs, int64_t Job::* first, int64_t index) {
  return &*(std::ranges::upper_bound(jobs, index, {}, first) - 1);
}

template <Format F>
void linear_in(Workspace& workspace, std::span<const Projection> projections) {
  std::vector<Job> jobs, inputs;  // the latter without those that share their neighbour's input
  int64_t all_panels = 0, all_rows = 0;
  size_t all_stretches = 0, all_bytes = 0;
  for (const Projection& projection : projections) {
    if (projection.matrix.format != F) continue;
    const Projection* last = jobs.empty() ? nullptr : jobs.back().projection;
    if (!last || last->x.data != projection.x.data || last->picks != projection.picks) {
      inputs.push_back({&projection, 0, all_rows, all_stretches});
      all_rows += projection.out.count;
      all_stretches += size_t(projection.out.count) * stretches_of<F>(projection.x.width);
    }
    jobs.push_back({&projection, all_panels, 0, inputs.back().first_stretch});
    all_panels += projection.matrix.panels();
    all_bytes += projection.matrix.bytes();
  }
  auto* stretches =
      static_cast<InputStretch<F>*>(workspace.scratch(sizeof(InputStretch<F>) * all_stretches));
  for_rows(workspace, int(all_rows), jobs[0].projection->x.width, [&](int row) {
    const Job& input = *job_at(inputs, &Job::first_row, row);
    prepare_row<F>(*input.projection, int(row - input.first_row), stretches + input.first_stretch);
  });

  // Where the weights are no larger than the activations, threads divide the rows as the other
  // kernels do, so that a row stays in one core's caches. Each band of rows then reads all weights.
  const int threads = workspace.pool.size(), rows = jobs[0].projection->out.count;
  const bool is_small = inputs.size() == 1 && all_bytes <= kBandedBytes;
  const int bands = is_small ? max(min(threads, rows / kMinBandRows), 1) : 1;
  // Every thread starts with the same number of tasks and, within one, the same number of panels.
  const int sharers = ceil_div(threads, bands);
  const int tasks = sharers * max(ceil_div(int(all_panels), kTaskPanels * sharers), 4);
  workspace.pool.run(bands * tasks, [&](int index) {
    const int band = index / tasks, task = index % tasks;
    const int64_t end = all_panels * (task + 1) / tasks;
    int64_t next = all_panels * task / tasks;
    for (const Job* job = job_at(jobs, &Job::first_panel, next); next < end; ++job) {
      const Projection& projection = *job->projection;
      const int first = int(next - job->first_panel);
      const int panels = min(int(end - next), projection.matrix.panels() - first);
      const auto edge = [&](int64_t at) {
        return min(round_up(int(projection.out.count * at / bands), kTileRows<F>),
                   projection.out.count);
      };
      for (int row = edge(band), last = edge(band + 1); row < last;) {
        const InputBlock<F> whole(stretches + job->first_stretch, projection, row / kBlockRows<F>);
        const InputBlock<F> block =
            whole.part(row - whole.first_row, min(whole.first_row + whole.rows, last) - row);
        row += block.rows;
        const auto multiply = [&](const InputBlock<F>& part) {
          with_constant<0, kFewRows>(part.rows <= kFewRows ? part.rows : 0, [&]<int kRows> {
            multiply_panels<F, kRows>(projection, first, panels, part);
          });
        };
        // Decoding the weights once does not pay for two small tiles.
        const bool is_halved =
            kTileRows<F> <= kSmallTileRows && ceil_div(block.rows, kFewRows) == 2;
        const int lower = is_halved ? ceil_div(block.rows, 2) : block.rows;
        multiply(block.part(0, lower));
        if (is_halved) multiply(block.part(lower, block.rows - lower));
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
        const PackedStretch<F> stretch(table.panel(tokens[row] / kPanel), g / kStretch<F>);
        for (int i = 0; i < kGroup; ++i) {
          out[row][g * kGroup + i] =
              stretch.weights(g % kStretch<F>, i, output / kLanes)[output % kLanes];
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
