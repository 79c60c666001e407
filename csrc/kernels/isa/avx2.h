// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TIER_LANES 8
#define TIER_LACKS_BYTE_DOT
#include "vectors.h"

namespace tokenmill {
namespace {

constexpr int kAccumulators = 12;  // of 16 registers

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE void store_f16(void* to, F32 values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Keeps a running sum in program order. GCC otherwise regroups the additions and spills the
// products.
INLINE I32 in_order(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return I32(sum);
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return in_order(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}

}  // namespace
}  // namespace tokenmill
