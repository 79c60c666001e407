// Targets AVX2, which has no exact product of bytes.
#pragma once

#define TIER_LACKS_BYTE_DOT
#include "x86_256.h"

namespace tokenmill {
namespace {

// Keeps a running sum in program order. GCC otherwise regroups the additions and spills the
// products.
INLINE I32 in_order(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return I32(sum);
}

// Adds to each lane the products of its two pairs of signed 16-bit values.
INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return in_order(__m256i(U32(sum) + U32(_mm256_madd_epi16(__m256i(a), __m256i(b)))));
}

// Adds to each half of a lane the products of its two unsigned codes and two signed inputs.
INLINE I32 dot_pairs(I32 sum, U32 codes, U32 inputs) {
  return in_order(
      _mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
}

// Adds each lane's two halves, each times its factor.
INLINE I32 add_halves(I32 sum, U32 factors) {
  return I32(_mm256_madd_epi16(__m256i(sum), __m256i(factors)));
}

INLINE U32 repeat_low_half(I32 x) {
  constexpr U32 kPicks = {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                          0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
  return look_up_bytes(U32(x), kPicks);
}

}  // namespace
}  // namespace tokenmill
