// Targets AVX-VNNI: Intel's desktop and laptop processors from Alder Lake on.
#pragma once

#include "x86_256.h"

namespace tokenmill {
namespace {

constexpr bool kByteDotIsSigned = false;

INLINE I32 dot_bytes(I32 sum, U32 codes, U32 inputs) {
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return I32(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace tokenmill
