// Turns a checkpoint's row-major matrix into panels, quantizing it on the way if asked.
#pragma once

#include "groups.h"
#include "quantize.h"

namespace tokenmill {
namespace {

// Interleaves one group of a panel, moving a Unit at a time.
template <class Unit>
void interleave(const uint8_t* from, size_t row_bytes, int rows, int bytes, int padded_bytes,
                uint8_t* to) {
  for (int r = 0; r < kPanel; ++r) {
    uint8_t row[kGroup * sizeof(float)] = {};
    if (r < rows) std::memcpy(row, from + r * row_bytes, bytes);
    for (int at = 0; at < padded_bytes; at += sizeof(Unit)) {
      store(to + at * kPanel + r * sizeof(Unit), load<Unit>(row + at));
    }
  }
}

template <Format F>
void pack_floats(const uint8_t* from, const Matrix& shape, int panel, int group, uint8_t* to) {
  constexpr int kBytes = layout_of(F).bits / 8;
  const size_t row_bytes = size_t(shape.inputs) * kBytes;
  interleave<std::conditional_t<F == Format::f16, uint16_t, uint32_t>>(
      from + panel * kPanel * row_bytes + group * kGroup * kBytes, row_bytes,
      shape.outputs - panel * kPanel, min(kGroup, shape.inputs - group * kGroup) * kBytes,
      kGroup * kBytes, to);
}

template <Format kSource>
void quantize_panel(const uint8_t* from, const float* importance, const Matrix& shape, int panel,
                    uint8_t* to) {
  const Layout layout = layout_of(shape.format);
  const int groups = ceil_div(shape.inputs, kGroup);
  for (int first = 0; first < groups; first += kGroupsPerHeader) {
    const int count = min(kGroupsPerHeader, groups - first);
    GroupWeights weights[kPanelVectors][kGroupsPerHeader];
    for (int g = 0; g < count; ++g) {
      alignas(kCacheLine) uint8_t floats[layout_of(kSource).group_bytes()];
      pack_floats<kSource>(from, shape, panel, first + g, floats);
      for (int v = 0; v < kPanelVectors; ++v) {
        UNROLL for (int i = 0; i < kGroup; ++i) weights[v][g][i] =
            PackedStretch<kSource>(floats, 0).weights(0, i, v);
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      if (layout.nested) {
        quantize_nested(layout, weights[v], importance, first, count, v, to);
      } else {
        for (int g = 0; g < count; ++g)
          quantize_q8_0(weights[v][g], v, to + layout.group_offset(first + g));
      }
    }
  }
}

void pack(Workspace& workspace, const uint8_t* from, Format source, const float* importance,
          const Matrix& shape, uint8_t* packed) {
  with_format(source, [&]<Format kSource> {
    workspace.pool.run(shape.panels(), [&](int panel) {
      uint8_t* to = packed + panel * shape.panel_bytes();
      if constexpr (layout_of(kSource).quantized) {
        repack_panel<kSource>(from, shape, panel, to);
      } else if (shape.format != kSource) {
        quantize_panel<kSource>(from, importance, shape, panel, to);
      } else {
        for (int g = 0; g * kGroup < shape.inputs; ++g) {
          pack_floats<kSource>(from, shape, panel, g, to + layout_of(kSource).group_offset(g));
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
