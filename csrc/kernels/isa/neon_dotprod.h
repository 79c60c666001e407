// Targets NEON with dot products: Apple silicon, Graviton 2 and later, Raspberry Pi 5.
#pragma once

#include <arm_neon.h>

#define TIER_LANES 4
#include "vectors.h"

namespace tokenmill {
namespace {

constexpr int kAccumulators = 24;  // of 32 registers
constexpr bool kFusesMultiplyAdd = true;
constexpr bool kByteDotIsSigned = true;

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

INLINE I32 load_u8(const uint8_t* from) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

// Each byte of `indexes` picks one of the table's first 16, which repeat across it.
INLINE U32 look_up_bytes(U32 table, U32 indexes) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indexes)));
}

INLINE F32 load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

INLINE void store_f16(void* to, F32 values) { store(to, vcvt_f16_f32(values)); }

INLINE I32 dot_bytes(I32 sum, U32 codes, U32 inputs) {
  return vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return vaddq_s32(sum,
                   vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

// Widens two signed bytes for each lane to its two halves.
INLINE U32 load_byte_pairs(const uint8_t* from) { return U32(vmovl_s8(load<int8x8_t>(from))); }

}  // namespace
}  // namespace tokenmill
