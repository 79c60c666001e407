// Holds one group of weights or of inputs, in the form that its dot product takes.
#pragma once

#include "dots.h"

namespace tokenmill {
namespace {

// Reads a packed group of weights in place. `v` counts the vectors across the panel.
template <Format F>
struct PackedGroup {
  static constexpr Layout kLayout = layout_of(F);
  const uint8_t *data, *header;

  INLINE PackedGroup(const uint8_t* panel, int group)
      : data(panel + kLayout.group_offset(group)), header(panel + kLayout.header_offset(group)) {}

  INLINE U32 line(int index, int v) const {
    return load<U32>(data + index * kLine + v * kLanes * 4);
  }

  INLINE U32 codes(int quad, int v) const {
    if constexpr (kLayout.bits == 8) {
      return line(quad, v);
    } else {
      const U32 nibbles = line(quad % 4, v) >> quad / 4 * 4 & 0x0f0f0f0f;
      constexpr int kExtra = kLayout.bits - 4;
      if constexpr (kLayout.is_fp4) {
        constexpr uint32_t kCodes[4] = {0x13121110, 0x1c181614, 0x0d0e0f10, 0x04080a0c};
        return look_up_bytes(by_lane<U32>([&](int i) { return kCodes[i % 4]; }), nibbles);
      }
      if (kExtra == 0) return nibbles;
      const U32 high = line(4 + quad * kExtra / 8, v);
      const int at = quad * kExtra % 8;
      return nibbles |
             ((at < 4 ? high << (4 - at) : high >> (at - 4)) & ((1u << kExtra) - 1) * 0x10101010);
    }
  }

  INLINE U32 operand(int step, int v) const {
    if constexpr (F == Format::f32) {
      return line(step, v);
    } else if constexpr (F == Format::f16) {
      return U32(load_f16(data + (step * kPanel + v * kLanes) * 2));
    } else if constexpr (F == Format::bf16) {
      return step % 2 ? line(step / 2, v) & 0xffff0000 : line(step / 2, v) << 16;
    } else {
      return DotOf<F>::operand(codes(step * kQuads / DotOf<F>::kSteps, v), step);
    }
  }

  INLINE F32 scale(int part, int v) const {
    const uint8_t* fields = data + kLayout.code_bytes();
    if (kLayout.has_exponent_scale) return F32(load_u8(fields + v * kLanes) << 23) * 0.5f;
    if (!kLayout.nested) return load_f16(fields + (part * kPanel + v * kLanes) * 2);
    const I32 multiples =
        load_u8(fields + part * kPanel + v * kLanes) - (kLayout.parts > 1 ? 128 : 0);
    return load_f16(header + v * kLanes * 2) * to_float(multiples);
  }

  INLINE F32 minimum(int v) const {
    const uint8_t* fields = data + kLayout.code_bytes();
    const int at = kPanel + v * kLanes;
    if (!kLayout.nested) return load_f16(fields + at * 2);
    return load_f16(header + at * 2) * to_float(load_u8(fields + at));
  }

  // Returns the weight that the center code stands for.
  INLINE F32 middle(int v) const {
    return kLayout.has_min ? multiply_add(scale(0, v), splat(kLayout.center()), minimum(v)) : F32{};
  }

  INLINE F32 weights(int input, int v) const {
    if constexpr (kLayout.quantized) {
      const I32 code = I32(codes(input / 4, v) >> (input % 4 * 8) & 0xff);
      if (kLayout.has_min) return to_float(code) * scale(0, v) + minimum(v);
      return to_float(code - kLayout.center()) * scale(input * kLayout.parts / kGroup, v);
    } else {
      return F32(operand(input, v));
    }
  }
};

// Holds the same group decoded once, for many rows of input.
template <Format F>
struct DecodedGroup {
  static constexpr Layout kLayout = layout_of(F);
  U32 operands[DotOf<F>::kSteps][kPanelVectors];
  F32 scales[kLayout.parts][kPanelVectors], middles[kPanelVectors];

  INLINE explicit DecodedGroup(const PackedGroup<F>& packed) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      UNROLL for (int step = 0; step < DotOf<F>::kSteps; ++step) {
        operands[step][v] = packed.operand(step, v);
      }
      UNROLL for (int part = 0; part < kLayout.parts; ++part) {
        if (kLayout.quantized) scales[part][v] = packed.scale(part, v);
      }
      if (kLayout.has_min) middles[v] = packed.middle(v);
    }
  }

  INLINE U32 operand(int step, int v) const { return operands[step][v]; }
  INLINE F32 scale(int part, int v) const { return scales[part][v]; }
  INLINE F32 middle(int v) const { return kLayout.has_min ? middles[v] : F32{}; }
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
  int32_t starts[layout_of(F).parts];
  float scale, rounder, sum;

  INLINE void assign(const GroupValues& from) {
    constexpr float kLargest = std::numeric_limits<typename Dot::Input>::max();
    // Magnitudes order as integers do, and then a NaN wins and reaches the output.
    I32 magnitudes{};
    UNROLL for (F32 x : from) magnitudes = max(magnitudes, I32(abs(x)));
    const float peak = F32(fold(magnitudes, [](I32 a, I32 b) { return max(a, b); }))[0];
    const float inverse = peak > 1e-30f ? kLargest / peak : 0;
    // Without its last two bits, its product with kRounder is exact.
    scale = std::bit_cast<float>(std::bit_cast<uint32_t>(peak * (1 / kLargest)) & ~3u);
    rounder = scale * -kRounder;

    constexpr int kParts = layout_of(F).parts, kVectors = kGroup / kLanes / kParts;
    int32_t rounded[kGroup];
    UNROLL for (int part = 0; part < kParts; ++part) {
      I32 sums{};
      UNROLL for (int v = part * kVectors; v < (part + 1) * kVectors; ++v) {
        const I32 integers = round_to_int(from[v] * inverse) << 16 >> 16;
        store(rounded + v * kLanes, Dot::arrange(integers));
        sums += integers;
      }
      sums = fold<4>(sums + swap_lanes<1>(sums), [](I32 a, I32 b) { return a + b; });
      starts[part] = Dot::start(layout_of(F).center(), sums[0], sums[2]);
      sum = float(sums[0] + sums[2]) * scale;  // for formats with a minimum, which have one part
    }
    for (int i = 0; i < kGroup; ++i) values[i] = typename Dot::Input(rounded[i]);
  }
};

}  // namespace
}  // namespace tokenmill
