// Stands in for the compiler's header, so that the x86 tiers build and run on any processor.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>

#include <cmath>
#include <cstring>

#ifndef _MM_FROUND_TO_NEAREST_INT
#define _MM_FROUND_TO_NEAREST_INT 0
#endif
#define __mmask16 simde__mmask16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// SIMDe 0.7 lacks the 512-bit conversions. Each is the 256-bit one on both halves.
template <class To, class HalfFrom, class From, class Convert>
To convert_halves(From from, Convert convert) {
  HalfFrom in[2];
  std::memcpy(in, &from, sizeof in);
  const decltype(convert(in[0])) out[2] = {convert(in[0]), convert(in[1])};
  To to;
  std::memcpy(&to, out, sizeof to);
  return to;
}

// Its multiply-adds round twice.
template <class Vector>
Vector fuse(Vector a, Vector b, Vector c) {
  for (size_t i = 0; i < sizeof c / sizeof(float); ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// It also lacks `dpwssd`, which is `madd` and a sum.
#undef _mm512_dpwssd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) simde_mm256_add_epi32(sum, simde_mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32(sum, a, b) simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(a, b))
#undef _mm512_cvtepi8_epi16
#define _mm512_cvtepi8_epi16(x) \
  convert_halves<simde__m512i, simde__m128i>(x, simde_mm256_cvtepi8_epi16)
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fuse
#define _mm512_fmadd_ps fuse
#undef _mm512_maskz_cvtepu8_epi32
#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtepu8_epi32(all, x) \
  convert_halves<simde__m512i, int64_t>(   \
      x, [](int64_t half) { return simde_mm256_cvtepu8_epi32(simde_mm_cvtsi64_si128(half)); })
#define _mm512_maskz_cvtph_ps(all, x) \
  convert_halves<simde__m512, simde__m128i>(x, simde_mm256_cvtph_ps)
#define _mm512_maskz_cvtps_ph(all, x, mode)  \
  convert_halves<simde__m256i, simde__m256>( \
      x, [](simde__m256 half) { return simde_mm256_cvtps_ph(half, mode); })
