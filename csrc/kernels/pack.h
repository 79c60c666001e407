// Turns a checkpoint's row-major matrix into panels, quantizing it on the way if asked.
#pragma once

#include "groups.h"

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

// Quantizes the `v`th vector of outputs. The largest weight takes the one code that has no
// opposite.
void quantize_q8_0(const F32 (&weights)[kGroup], int v, uint8_t* to) {
  constexpr Layout kLayout = layout_of(Format::q8_0);
  F32 peak{};
  for (F32 weight : weights) peak = abs(weight) <= abs(peak) || peak != peak ? peak : weight;
  uint8_t* scale_at = to + kLayout.code_bytes() + v * kLanes * 2;
  store_f16(scale_at, clamp(peak / -128.0f, -kLargestF16, kLargestF16));
  const F32 scale = load_f16(scale_at);
  const F32 inverse = scale == 0.0f ? F32{} : 1.0f / scale;
  for (int quad = 0; quad < kGroup / 4; ++quad) {
    U32 codes{};
    for (int i = 0; i < 4; ++i) {
      codes |= U32(round_to_int(clamp(weights[quad * 4 + i] * inverse, -128, 127)) + 128) << i * 8;
    }
    store(to + (quad * kPanel + v * kLanes) * 4, codes);
  }
}

template <Format kSource>
void pack_panel(const uint8_t* from, const Matrix& shape, int panel, uint8_t* to) {
  for (int g = 0; g * kGroup < shape.inputs; ++g) {
    uint8_t* group = to + layout_of(shape.format).group_offset(g);
    if (shape.format == kSource) {
      pack_floats<kSource>(from, shape, panel, g, group);
      continue;
    }
    alignas(kCacheLine) uint8_t floats[layout_of(kSource).group_bytes()];
    pack_floats<kSource>(from, shape, panel, g, floats);
    for (int v = 0; v < kPanelVectors; ++v) {
      F32 weights[kGroup];
      UNROLL for (int i = 0; i < kGroup; ++i) {
        weights[i] = PackedGroup<kSource>(floats, 0).weights(i, v);
      }
      quantize_q8_0(weights, v, group);
    }
  }
}

void pack(Workspace& workspace, const uint8_t* from, Format source, const Matrix& shape,
          uint8_t* to) {
  with_format(source, [&]<Format kSource> {
    if constexpr (!layout_of(kSource).quantized) {
      workspace.pool.run(shape.panels(), [&](int panel) {
        pack_panel<kSource>(from, shape, panel, to + panel * shape.panel_bytes());
      });
    }
  });
}

}  // namespace
}  // namespace tokenmill
