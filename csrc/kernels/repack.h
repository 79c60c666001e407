// Moves GGUF's quantized blocks into panels. No number changes.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

// Holds a group's codes, a byte each.
using Quads = U32[kQuads];

INLINE void store_codes(const Layout& layout, const Quads& quads, int v, uint8_t* group) {
  const auto put = [&](int line, U32 bits) { store(group + line * kLine + v * kLanes * 4, bits); };
  if (layout.bits == 8) {
    for (int q = 0; q < kQuads; ++q) put(q, quads[q]);
    return;
  }
  if (layout.bits == 2) {
    for (int q = 0; q < 2; ++q) {
      put(q, quads[q] | quads[q + 2] << 2 | quads[q + 4] << 4 | quads[q + 6] << 6);
    }
    return;
  }
  if (layout.bits == 3) {
    const U32 tops = (quads[6] >> 2 & 0x01010101) | (quads[7] >> 1 & 0x02020202);
    for (int q = 0; q < 3; ++q) {
      put(q, quads[q] | quads[q + 3] << 3 | (q < 2 ? quads[q + 6] & 0x03030303 : tops) << 6);
    }
    return;
  }
  for (int q = 0; q < 4; ++q) put(q, (quads[q] & 0x0f0f0f0f) | (quads[q + 4] & 0x0f0f0f0f) << 4);
  const int extra = layout.bits - 4;
  U32 high[2] = {};
  for (int q = 0; q < kQuads; ++q)
    high[q * extra / 8] |= (quads[q] >> 4 & 0x03030303) << q * extra % 8;
  for (int line = 0; line < extra; ++line) put(4 + line, high[line]);
}

// Reads one row's part of a group, within the stored block that holds it.
template <Format F>
struct StoredGroup {
  static constexpr Layout kLayout = layout_of(F);
  const uint8_t* block;
  int index;  // among the block's groups

  uint32_t word(int offset) const { return load<uint32_t>(block + offset); }
  uint32_t nibbles(int offset, int upper) const { return word(offset) >> 4 * upper & 0x0f0f0f0f; }

  uint32_t codes(int quad) const {
    constexpr int kEnd = kLayout.stored_bytes();
    const int at = 4 * quad;
    if constexpr (kLayout.is_unpacked) {
      return word(kEnd - 256 + index * kGroup + at) & ((1 << kLayout.bits) - 1) * 0x01010101;
    } else if constexpr (F == Format::q2_k) {
      return word(16 + index / 4 * 32 + at) >> index % 4 * 2 & 0x03030303;
    } else if constexpr (F == Format::q3_k) {
      const uint32_t high = word(at) >> index & 0x01010101;
      return (word(32 + index / 4 * 32 + at) >> index % 4 * 2 & 0x03030303) | high << 2;
    } else if constexpr (F == Format::iq4_xs) {
      return nibbles(8 + index * 16 + at % 16, quad / 4);
    } else if constexpr (F == Format::q8_0) {
      return word(2 + at) ^ 0x80808080;
    } else if constexpr (F == Format::q6_k) {
      const uint32_t high = word(128 + index / 4 * 32 + at) >> index % 4 * 2 & 0x03030303;
      return nibbles(index / 4 * 64 + index % 2 * 32 + at, index / 2 % 2) | high << 4;
    } else if constexpr (kLayout.nested) {
      const uint32_t high = kLayout.bits == 5 ? word(16 + at) >> index & 0x01010101 : 0;
      return nibbles(kEnd - 128 + index / 2 * 32 + at, index % 2) | high << 4;
    } else {
      const uint32_t four_bits = kLayout.bits == 5 ? word(kEnd - 20) >> at & 15 : 0;
      const uint32_t high = four_bits * 0x00204081 & 0x01010101;  // one to each byte
      return nibbles(kEnd - 16 + at % 16, quad / 4) | high << 4;
    }
  }

  // Field 0 is the scale. Field 1 is a second one or the minimum, which nested blocks negate.
  uint16_t half_float(int field) const {
    constexpr bool kAreLast = F == Format::q2_k || F == Format::q3_k || F == Format::q6_k;
    constexpr int kFirst = kAreLast ? kLayout.stored_bytes() - 2 * (1 + kLayout.has_min) : 0;
    const uint16_t bits = load<uint16_t>(block + kFirst + 2 * field);
    return kLayout.nested && field == 1 ? bits ^ 0x8000 : bits;
  }

  uint8_t multiple(int field) const {
    const int at = kLayout.parts * index + field;
    if (kLayout.is_unpacked) return block[2 + at] ^ 0x80;
    if (F == Format::q6_k) return block[192 + at] ^ 0x80;
    if (F == Format::q2_k) return block[at];
    if (F == Format::q3_k) {
      const int low = block[96 + at % 8] >> at / 8 * 4, high = block[104 + at % 4] >> at / 4 * 2;
      return uint8_t(((low & 15) | (high & 3) << 4) - 32 + 128);
    }
    if (F == Format::iq4_xs) {
      const int low = block[4 + at / 2] >> at % 2 * 4, high = block[2 + at / 4] >> at % 4 * 2;
      return uint8_t(((low & 15) | (high & 3) << 4) - 32 + 128);
    }
    const uint8_t* six_bits = block + 4;
    if (index < 4) return six_bits[4 * field + index] & 63;
    return uint8_t((six_bits[4 + index] >> 4 * field & 15) |
                   six_bits[4 * field + index - 4] >> 6 << 4);
  }
};

template <Format F>
void repack_panel(const uint8_t* from, const Matrix& shape, int panel, uint8_t* to) {
  constexpr Layout kLayout = layout_of(F);
  constexpr int kGroupsPerBlock = kLayout.stored_weights() / kGroup;
  constexpr int kHalfFloats =
      kLayout.has_exponent_scale ? 0 : (kLayout.nested ? 1 : kLayout.parts) + kLayout.has_min;
  static constexpr uint8_t kPadding[kLayout.stored_bytes()] = {};
  const size_t row_bytes = size_t(shape.inputs / kLayout.stored_weights()) * sizeof kPadding;

  for (int g = 0; g * kGroup < shape.inputs; ++g) {
    uint8_t* group = to + kLayout.group_offset(g);
    uint8_t* fields = group + kLayout.code_bytes();
    uint8_t* half_floats = kLayout.nested ? to + kLayout.header_offset(g) : fields;
    uint32_t codes[kQuads][kPanel];
    for (int lane = 0; lane < kPanel; ++lane) {
      const int row = panel * kPanel + lane;
      const StoredGroup<F> stored{
          row < shape.outputs ? from + row * row_bytes + g / kGroupsPerBlock * sizeof kPadding
                              : kPadding,
          g % kGroupsPerBlock};
      UNROLL for (int q = 0; q < kQuads; ++q) codes[q][lane] = stored.codes(q);
      if (kLayout.has_exponent_scale) fields[lane] = stored.block[0];
      for (int field = 0; field < kHalfFloats; ++field) {
        store(half_floats + (field * kPanel + lane) * 2, stored.half_float(field));
      }
      if constexpr (kLayout.nested) {
        for (int field = 0; field < kLayout.fields(); ++field) {
          fields[field * kPanel + lane] = stored.multiple(field);
        }
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      Quads quads;
      UNROLL for (int q = 0; q < kQuads; ++q) quads[q] = load<U32>(codes[q] + v * kLanes);
      store_codes(kLayout, quads, v, group);
    }
  }
}

}  // namespace
}  // namespace tokenmill
