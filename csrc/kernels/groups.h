// One group of weights or of inputs, in the form that its dot product takes.
#pragma once

#include "dots.h"

namespace tokenmill {
namespace {

// A group of weights, read where it lies. `v` counts the vectors across the panel.
template <Format F>
struct PackedGroup {
  static constexpr Layout kLayout = layout_of(F);
  const uint8_t* data;

  PackedGroup(const uint8_t* panel, int group) : data(panel + kLayout.group_offset(group)) {}

  INLINE U32 line(int index, int v) const {
    return load<U32>(data + (index * kPanel + v * kLanes) * 4);
  }

  // The codes of inputs 4 * quad to 4 * quad + 3, a byte each.
  INLINE U32 codes(int quad, int v) const { return line(quad, v); }

  INLINE U32 operand(int step, int v) const {
    if constexpr (F == Format::f32) {
      return line(step, v);
    } else if constexpr (F == Format::f16) {
      return U32(load_f16(data + (step * kPanel + v * kLanes) * 2));
    } else if constexpr (F == Format::bf16) {
      return step % 2 ? line(step / 2, v) & 0xffff0000 : line(step / 2, v) << 16;
    } else {
      return DotOf<F>::operand(codes(step * 8 / DotOf<F>::kSteps, v), step);
    }
  }

  INLINE F32 scale(int v) const { return load_f16(data + kLayout.code_bytes() + v * kLanes * 2); }

  INLINE F32 weights(int input, int v) const {
    if constexpr (kLayout.quantized) {
      const I32 code = I32(codes(input / 4, v) >> (input % 4 * 8) & 0xff);
      return to_float(code - kLayout.zero()) * scale(v);
    } else {
      return F32(operand(input, v));
    }
  }
};

// The same group decoded once, for many rows of input.
template <Format F>
struct DecodedGroup {
  U32 operands[DotOf<F>::kSteps][kPanelVectors];
  F32 scales[kPanelVectors];

  INLINE explicit DecodedGroup(const PackedGroup<F>& packed) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      UNROLL for (int step = 0; step < DotOf<F>::kSteps; ++step) {
        operands[step][v] = packed.operand(step, v);
      }
      if constexpr (layout_of(F).quantized) scales[v] = packed.scale(v);
    }
  }

  INLINE U32 operand(int step, int v) const { return operands[step][v]; }
  INLINE F32 scale(int v) const { return scales[v]; }
};

using GroupValues = F32[kGroup / kLanes];

template <Format F, bool = layout_of(F).quantized>
struct InputGroup {
  float values[kGroup];

  INLINE void assign(const GroupValues& from) { std::memcpy(values, from, sizeof values); }
};

// The scale belongs to one group of one row, so no row's rounding depends on another row.
template <Format F>
struct InputGroup<F, true> {
  using Dot = DotOf<F>;
  typename Dot::Input values[kGroup];
  int32_t start;
  float scale;

  INLINE void assign(const GroupValues& from) {
    constexpr float kLargest = std::numeric_limits<typename Dot::Input>::max();
    // Magnitudes order as integers do, and then a NaN wins and reaches the output.
    I32 magnitudes{};
    UNROLL for (F32 x : from) magnitudes = max(magnitudes, I32(abs(x)));
    const float peak = F32(fold(magnitudes, [](I32 a, I32 b) { return max(a, b); }))[0];
    const float inverse = peak > 1e-30f ? kLargest / peak : 0;
    scale = peak * (1 / kLargest);

    int32_t rounded[kGroup];
    U32 sums{};
    UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      const I32 integers = round_to_int(from[v] * inverse) << 16 >> 16;
      store(rounded + v * kLanes, Dot::arrange(integers));
      sums += U32(integers);
    }
    for (int i = 0; i < kGroup; ++i) values[i] = typename Dot::Input(rounded[i]);
    sums = fold<4>(sums + swap_lanes<1>(sums), [](U32 a, U32 b) { return a + b; });
    start = Dot::start(layout_of(F).zero(), int(sums[0]), int(sums[2]));
  }
};

}  // namespace
}  // namespace tokenmill
