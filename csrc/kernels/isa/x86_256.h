// Holds what the 256-bit x86 tiers share: AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TIER_LANES 8
#include "vectors.h"

namespace tokenmill {
namespace {

constexpr int kAccumulators = 12;  // of 16 registers
constexpr bool kFusesMultiplyAdd = true;

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

INLINE I32 load_u8(const uint8_t* from) {
  return I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

// Each byte of `indexes` picks one of the table's first 16, which repeat across it.
INLINE U32 look_up_bytes(U32 table, U32 indexes) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indexes)));
}

INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE void store_f16(void* to, F32 values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Widens two signed bytes for each lane to its two halves.
INLINE U32 load_byte_pairs(const uint8_t* from) {
  return U32(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

}  // namespace
}  // namespace tokenmill
