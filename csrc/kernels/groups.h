// Holds weights in the form that their dot product takes.
#pragma once

#include "dots.h"

namespace tokenmill {
namespace {

// A stretch is the groups that a tile goes through with its totals in registers: those of one
// header. A format without headers has as many where registers are plenty, and otherwise just one.
template <Format F>
constexpr int kStretch =
    layout_of(F).nested || (layout_of(F).quantized && kPanelVectors == 1) ? kGroupsPerHeader : 1;

// A nested format's minimums are multiplied apart from its codes, two parts at a time.
template <Format F>
constexpr int kMinimumPairs =
    layout_of(F).nested && layout_of(F).has_min ? kGroupsPerHeader * layout_of(F).parts / 2 : 0;

template <Format F>
constexpr int kRuns = DotOf<F>::runs(layout_of(F));

// Reads a stretch of a panel in place. `g` counts its groups, and `v` the vectors across the panel.
template <Format F>
struct PackedStretch {
  static constexpr Layout kLayout = layout_of(F);
  static constexpr int kBytes = kLayout.header_bytes() + kStretch<F> * kLayout.group_bytes();
  const uint8_t* header;

  INLINE PackedStretch(const uint8_t* panel, int index) : header(panel + size_t(index) * kBytes) {}

  INLINE const uint8_t* group(int g) const {
    return header + kLayout.header_bytes() + g * kLayout.group_bytes();
  }

  INLINE U32 line(int g, int index, int v) const {
    return load<U32>(group(g) + index * kLine + v * kLanes * 4);
  }

  INLINE U32 stored_bits(int g, int quad, int v) const {
    if constexpr (kLayout.bits == 8) {
      return line(g, quad, v);
    } else if constexpr (kLayout.bits == 2) {
      return line(g, quad % 2, v) >> quad / 2 * 2 & 0x03030303;
    } else if constexpr (kLayout.bits == 3) {
      if (quad < 6) return line(g, quad % 3, v) >> quad / 3 * 3 & 0x07070707;
      return (line(g, quad - 6, v) >> 6 & 0x03030303) | (line(g, 2, v) >> (quad - 2) & 0x04040404);
    } else {
      const U32 nibbles = line(g, quad % 4, v) >> quad / 4 * 4 & 0x0f0f0f0f;
      constexpr int kExtra = kLayout.bits - 4;
      if (kExtra == 0) return nibbles;
      const U32 high = line(g, 4 + quad * kExtra / 8, v);
      const int at = quad * kExtra % 8;
      return nibbles |
             ((at < 4 ? high << (4 - at) : high >> (at - 4)) & ((1u << kExtra) - 1) * 0x10101010);
    }
  }

  INLINE U32 codes(int g, int quad, int v) const {
    if constexpr (kLayout.has_codebook()) {
      static constexpr auto kTable = [] {
        std::array<uint8_t, sizeof(U32)> table;
        for (size_t i = 0; i < table.size(); ++i) {
          table[i] = uint8_t(kLayout.codebook[i % 16] + kLayout.center());
        }
        return table;
      }();
      return look_up_bytes(load<U32>(kTable.data()), stored_bits(g, quad, v));
    } else {
      return stored_bits(g, quad, v);
    }
  }

  INLINE U32 operand(int g, int step, int v) const {
    if constexpr (F == Format::f32) {
      return line(g, step, v);
    } else if constexpr (F == Format::f16) {
      return U32(load_f16(group(g) + (step * kPanel + v * kLanes) * 2));
    } else if constexpr (F == Format::bf16) {
      return step % 2 ? line(g, step / 2, v) & 0xffff0000 : line(g, step / 2, v) << 16;
    } else {
      constexpr int kCenter = kLayout.center();
      const U32 quad = codes(g, step * kQuads / DotOf<F>::kSteps, v);
      if constexpr (DotOf<F>::kFoldsMultiples) {
        return DotOf<F>::fold(quad, multiples(g, step * kLayout.parts / kQuads, v), kCenter);
      } else {
        return DotOf<F>::operand(quad, step, kCenter);
      }
    }
  }

  INLINE I32 byte_field(int g, int field, int v) const {
    return load_u8(group(g) + kLayout.code_bytes() + field * kPanel + v * kLanes);
  }

  INLINE F32 f16_field(int g, int field, int v) const {
    return load_f16(group(g) + kLayout.code_bytes() + (field * kPanel + v * kLanes) * 2);
  }

  INLINE I32 multiples(int g, int part, int v) const {
    const I32 bytes = byte_field(g, part, v);
    return kLayout.bits == 2 ? bytes & 15 : kLayout.has_min ? bytes : bytes - 128;
  }

  // In a nested format, this is yet to be multiplied by the header's.
  INLINE F32 scale(int g, int run, int v) const {
    const int part = run * kLayout.parts / kRuns<F>;
    if constexpr (kLayout.nested) return DotOf<F>::scale_of(multiples(g, part, v));
    if (kLayout.has_exponent_scale) return F32(byte_field(g, 0, v) << 23) * 0.5f;
    return f16_field(g, part, v);
  }

  INLINE F32 minimum(int g, int v) const { return f16_field(g, 1, v); }

  // Returns a nested format's multiples of the header's minimum. `index` counts the stretch's
  // parts.
  INLINE I32 minimum_multiples(int index, int v) const {
    const int g = index / kLayout.parts, part = index % kLayout.parts;
    return kLayout.bits == 2 ? byte_field(g, part, v) >> 4 : byte_field(g, 1, v);
  }

  // A stretch of `count` groups may end within a pair. Then its last part repeats.
  INLINE U32 minimum_pair(int pair, int count, int v) const {
    const int second = kLayout.parts == 2 ? 2 * pair + 1 : min(2 * pair + 1, count - 1);
    return U32(minimum_multiples(2 * pair, v) | minimum_multiples(second, v) << 16);
  }

  INLINE F32 header_scale(int v) const { return load_f16(header + v * kLanes * 2) * kLayout.unit; }
  INLINE F32 header_minimum(int v) const { return load_f16(header + (kPanel + v * kLanes) * 2); }

  INLINE F32 weights(int g, int input, int v) const {
    if constexpr (kLayout.quantized) {
      const int part = input * kLayout.parts / kGroup;
      const I32 code = I32(codes(g, input / 4, v) >> (input % 4 * 8) & 0xff) - kLayout.center();
      const F32 step = kLayout.nested ? header_scale(v) * to_float(multiples(g, part, v))
                                      : scale(g, input * kRuns<F> / kGroup, v);
      if (!kLayout.has_min) return to_float(code) * step;
      if (!kLayout.nested) return to_float(code) * step + minimum(g, v);
      const F32 low = to_float(minimum_multiples(g * kLayout.parts + part, v));
      return to_float(code) * step + header_minimum(v) * low;
    } else {
      return F32(operand(g, input, v));
    }
  }
};

// Says whether two formats are multiplied alike once they are decoded.
template <Format A, Format B>
constexpr bool kAreAlike =
    std::is_same_v<DotOf<A>, DotOf<B>> &&
    DotOf<A>::runs(layout_of(A)) == DotOf<B>::runs(layout_of(B)) &&
    layout_of(A).has_min == layout_of(B).has_min && layout_of(A).nested == layout_of(B).nested;

// Returns the first format that is like F. They share their code for many rows.
template <Format F, int I = 0>
constexpr Format first_alike() {
  if constexpr (kAreAlike<F, Format(I)>) {
    return Format(I);
  } else {
    return first_alike<F, I + 1>();
  }
}

// Holds a stretch decoded once, for many rows of input. It has a scale for each run.
template <Format F>
struct DecodedStretch {
  static constexpr Layout kLayout = layout_of(F);
  struct Group {
    U32 operands[DotOf<F>::kSteps][kPanelVectors];
    F32 scales[kRuns<F>][kPanelVectors], minimums[kPanelVectors];
  } groups[kStretch<F>];
  U32 minimum_pairs[max(kMinimumPairs<F>, 1)][kPanelVectors];
  F32 header_scales[kPanelVectors], header_minimums[kPanelVectors];

  template <Format kPacked>
  INLINE void assign(const PackedStretch<kPacked>& packed, int count) {
    constexpr bool kHasScales = kLayout.quantized && !DotOf<F>::kFoldsMultiples;
    NO_UNROLL for (int g = 0; g < count; ++g) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        UNROLL for (int first = 0; first < DotOf<F>::kSteps; first += kQuads) {
          U32 operands[kQuads];  // or each store would make the compiler read the bytes again
          UNROLL for (int i = 0; i < kQuads; ++i) operands[i] = packed.operand(g, first + i, v);
          UNROLL for (int i = 0; i < kQuads; ++i) groups[g].operands[first + i][v] = operands[i];
        }
        UNROLL for (int run = 0; run < (kHasScales ? kRuns<F> : 0); ++run) {
          groups[g].scales[run][v] = packed.scale(g, run, v);
        }
        if (kLayout.has_min && !kLayout.nested) groups[g].minimums[v] = packed.minimum(g, v);
      }
    }
    UNROLL for (int v = 0; v < (kLayout.nested ? kPanelVectors : 0); ++v) {
      header_scales[v] = packed.header_scale(v);
      if (!kLayout.has_min) continue;
      header_minimums[v] = packed.header_minimum(v);
      for (int pair = 0; 2 * pair < count * kLayout.parts; ++pair) {
        minimum_pairs[pair][v] = packed.minimum_pair(pair, count, v);
      }
    }
  }

  INLINE U32 operand(int g, int step, int v) const { return groups[g].operands[step][v]; }
  INLINE F32 scale(int g, int run, int v) const { return groups[g].scales[run][v]; }
  INLINE F32 minimum(int g, int v) const { return groups[g].minimums[v]; }
  INLINE U32 minimum_pair(int pair, int /*count*/, int v) const { return minimum_pairs[pair][v]; }
  INLINE F32 header_scale(int v) const { return header_scales[v]; }
  INLINE F32 header_minimum(int v) const { return header_minimums[v]; }
};

}  // namespace
}  // namespace tokenmill
