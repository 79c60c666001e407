// Targets any processor, with whatever the compiler makes of 128-bit vectors.
#pragma once

#define TIER_LANES 4
#include "vectors.h"

namespace tokenmill {
namespace {

constexpr int kAccumulators = 12;
constexpr bool kFusesMultiplyAdd = false;
constexpr bool kByteDotIsSigned = false;

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

INLINE I32 load_u8(const uint8_t* from) { return I32{from[0], from[1], from[2], from[3]}; }

// Each byte of `indexes` picks one of the table's first 16, which repeat across it.
INLINE U32 look_up_bytes(U32 table, U32 indexes) {
  using U8 = uint8_t __attribute__((vector_size(kLanes * 4)));
  U8 picked = U8(indexes);
  for (int i = 0; i < kLanes * 4; ++i) picked[i] = U8(table)[picked[i]];
  return U32(picked);
}

INLINE F32 load_f16(const void* from) {
  using U16 = uint16_t __attribute__((vector_size(kLanes * 2)));
  const U32 half = __builtin_convertvector(load<U16>(from), U32);
  const U32 magnitude = (half & 0x7fff) << 13;
  const U32 finite = U32(F32(magnitude) * 0x1p112f);
  return F32((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

// Rounds to nearest even. The values are within f16's range, or NaN.
INLINE void store_f16(void* to, F32 values) {
  using U16 = uint16_t __attribute__((vector_size(kLanes * 2)));
  const U32 magnitude = U32(values) & 0x7fffffff;
  // Adding a half leaves a subnormal's bits at the bottom of the mantissa.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - 0x3f000000;
  const U32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 finite = magnitude < 0x38800000 ? subnormal : normal;
  const U32 half = magnitude > 0x7f800000 ? U32{} + 0x7e00 : finite;
  store(to, __builtin_convertvector(half | (U32(values) >> 16 & 0x8000), U16));
}

// Adds to each lane the products of its four unsigned codes and four signed inputs.
INLINE I32 dot_bytes(I32 sum, U32 codes, U32 inputs) {
  using I16 = int16_t __attribute__((vector_size(kLanes * 4)));
  const U32 even = U32(I16(codes & 0x00ff00ff) * (I16(inputs << 8 & 0xff00ff00) >> 8));
  const U32 odd = U32(I16(codes >> 8 & 0x00ff00ff) * (I16(inputs) >> 8));
  return sum + (I32(even << 16) >> 16) + (I32(even) >> 16) + (I32(odd << 16) >> 16) +
         (I32(odd) >> 16);
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return I32(U32(sum) + U32((I32(a << 16) >> 16) * (I32(b << 16) >> 16)) +
             U32((I32(a) >> 16) * (I32(b) >> 16)));
}

// Widens two signed bytes for each lane to its two halves.
INLINE U32 load_byte_pairs(const uint8_t* from) {
  using I8 = int8_t __attribute__((vector_size(kLanes * 2)));
  using I16 = int16_t __attribute__((vector_size(kLanes * 4)));
  return U32(__builtin_convertvector(load<I8>(from), I16));
}

}  // namespace
}  // namespace tokenmill
