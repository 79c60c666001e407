// Targets AVX-512 with VNNI: Xeons from Cascade Lake on, and AMD from Zen 4 on.
#pragma once

#include <immintrin.h>

#define TIER_LANES 16
#include "vectors.h"

namespace tokenmill {
namespace {

constexpr int kAccumulators = 24;  // of 32 registers
constexpr bool kFusesMultiplyAdd = true;
constexpr bool kByteDotIsSigned = false;

// The unmasked conversions make GCC 12 warn of an uninitialized value. The instructions are the
// same.
constexpr __mmask16 kAllLanes = 0xffff;

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

INLINE I32 load_u8(const uint8_t* from) {
  return I32(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)));
}

// Each byte of `indexes` picks one of the table's first 16, which repeat across it.
INLINE U32 look_up_bytes(U32 table, U32 indexes) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indexes)));
}

INLINE F32 load_f16(const void* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
}

INLINE void store_f16(void* to, F32 values) {
  store(to, _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE I32 dot_bytes(I32 sum, U32 codes, U32 inputs) {
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

// Widens two signed bytes for each lane to its two halves.
INLINE U32 load_byte_pairs(const uint8_t* from) {
  return U32(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

}  // namespace
}  // namespace tokenmill
