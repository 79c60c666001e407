// Defines the ways to multiply a group of weights by a group of inputs. Each takes kSteps steps,
// and a step multiplies one vector of weights by 32 bits of input that are the same in every lane.
#pragma once

#include <bit>

#include "simd.h"

namespace tokenmill {
namespace {

struct FloatDot {
  using Input = float;
  using Sum = F32;
  static constexpr int kSteps = kGroup;
  static constexpr bool kFoldsMultiples = false;
  static constexpr bool kSharesScale = false;

  static constexpr int runs(const Layout&) { return 1; }
  static constexpr bool needs_start(const Layout&) { return false; }
  static INLINE Sum step(Sum sum, U32 weights, U32 input) {
    return multiply_add(F32(weights), F32(input), sum);
  }
};

// Integer sums are exact. A group has one or more runs, each with a sum of its own. They start from
// minus the codes' center times the inputs' sum, which lets the codes stay unsigned. `start` gets
// that sum in two halves: over the first two inputs of every four, and over the last two.
struct IntegerDot {
  using Input = int8_t;
  using Sum = I32;
  static constexpr int kSteps = kGroup / 4;
  static constexpr bool kSumsHalves = false;
  static constexpr bool kFoldsMultiples = false;
  static constexpr bool kSharesScale = false;

  static constexpr int runs(const Layout& layout) { return layout.parts; }
  static constexpr bool needs_start(const Layout& layout) { return layout.center(); }
  static INLINE I32 arrange(I32 inputs) { return inputs; }
  static INLINE U32 operand(U32 codes, int /*step*/, int /*center*/) { return codes; }
  static INLINE int32_t start(int center, int first, int last) { return -center * (first + last); }
  // Turns a nested format's small integers into what `add` takes as the weights' scale.
  static INLINE F32 scale_of(I32 multiples) { return to_float(multiples); }
  // Adds the sum, times both scales, to a total. `rounder` is the inputs' scale times -kRounder.
  static INLINE F32 add(F32 total, Sum sum, F32 weight_scale, float scale, float /*rounder*/) {
    return multiply_add(to_float(sum) * scale, weight_scale, total);
  }
};

#ifdef TIER_LACKS_BYTE_DOT

// AVX2's byte product saturates on 8-bit codes. Inputs of 16 bits cost no more than working around
// that, and lose far less.
struct WordDot : IntegerDot {
  using Input = int16_t;
  static constexpr int kSteps = kGroup / 2;

  // A lane's even bytes are multiplied first, then its odd ones.
  static INLINE I32 arrange(I32 inputs) {
    return by_lane<I32>([&](int i) { return inputs[(i & ~3) | (i & 1) << 1 | (i & 2) >> 1]; });
  }
  static INLINE U32 operand(U32 codes, int step, int /*center*/) {
    using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));
    return step % 2 ? U32(U16(codes) >> 8) : codes & 0x00ff00ff;
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_words(sum, codes, inputs); }
};

// Narrower weights are summed in 16-bit halves of a lane. A half may wrap on the way, but the
// inputs are scaled so that it ends in range. Wide codes get two runs, to keep that scale fine.
struct NarrowDot : IntegerDot {
  static constexpr bool kSumsHalves = true;

  static constexpr int runs(const Layout& layout) { return layout.reach() > 32 ? 2 : layout.parts; }
  static INLINE int32_t start(int center, int first, int last) {
    return int32_t(uint16_t(-center * first) | uint32_t(-center * last) << 16);
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_pairs(sum, codes, inputs); }
  static INLINE F32 add(F32 total, Sum sum, F32 weight_scale, float scale, float rounder) {
    return IntegerDot::add(total, add_halves(sum, U32{} + 0x10001), weight_scale, scale, rounder);
  }
};

// The product that adds the halves also applies a nested format's multiples, at no cost.
struct NestedNarrowDot : NarrowDot {
  static INLINE F32 scale_of(I32 multiples) { return F32(repeat_low_half(multiples)); }
  static INLINE F32 add(F32 total, Sum sum, F32 multiples, float scale, float /*rounder*/) {
    return multiply_add(to_float(add_halves(sum, U32(multiples))), splat(scale), total);
  }
};

template <Format F>
using CodeDot =
    std::conditional_t<layout_of(F).bits == 8, WordDot,
                       std::conditional_t<layout_of(F).nested, NestedNarrowDot, NarrowDot>>;

#else

// A sum stays below 2^22. Started from the bits of kRounder, it needs no conversion: it reads as
// the float kRounder + sum, and one fused multiply-add both scales it and takes kRounder off.
struct ByteDot : IntegerDot {
  static constexpr bool needs_start(const Layout&) { return true; }
  static INLINE int32_t start(int center, int first, int last) {
    return std::bit_cast<int32_t>(kRounder) + IntegerDot::start(center, first, last);
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_bytes(sum, codes, inputs); }
  static INLINE F32 add(F32 total, Sum sum, F32 weight_scale, float scale, float rounder) {
    const F32 scaled = kFusesMultiplyAdd ? multiply_add(F32(sum), splat(scale), splat(rounder))
                                         : (F32(sum) - kRounder) * scale;
    return multiply_add(scaled, weight_scale, total);
  }
};

// Where both factors of the byte product are signed, codes over 127 lose their center beforehand.
template <class Dot>
struct Centered : Dot {
  static INLINE U32 operand(U32 codes, int /*step*/, int center) {
    using U8 = uint8_t __attribute__((vector_size(kLanes * 4)));
    return U32(U8(codes) - uint8_t(center));
  }
  static INLINE int32_t start(int /*center*/, int /*first*/, int /*last*/) {
    return ByteDot::start(0, 0, 0);
  }
};

// The groups under one header share a scale for their inputs, each times a power of two. That power
// is in the exponent that a sum starts from, so it costs no multiplication.
struct NestedByteDot : ByteDot {
  static constexpr bool kSharesScale = true;

  static INLINE F32 add(F32 total, Sum sum, F32 multiples, float /*scale*/, float rounder) {
    return multiply_add(F32(sum) + rounder, multiples, total);
  }
};

// A code of two or three bits still fits a byte when it is multiplied by its part's multiple.
struct FoldedDot : NestedByteDot {
  static constexpr bool kFoldsMultiples = true;
  static constexpr int kCenter = 127;  // the products are -124 to 128

  static constexpr int runs(const Layout&) { return 1; }
  static INLINE int32_t start(int center, int first, int last) {
    return ByteDot::start(center ? kCenter : 0, first, last);
  }
  // Two bytes are multiplied at once. Each ends in range, so nothing is left carried between them.
  static INLINE U32 fold(U32 codes, I32 multiples, int center) {
    using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));
    const U16 factors = U16((U32(multiples) & 0xffff) | U32(multiples) << 16);
    const U16 products = U16(codes) * factors;
    return U32(center ? products + (kCenter - factors * uint16_t(center)) * 0x101 : products);
  }
  static INLINE F32 add(F32 total, Sum sum, F32 /*multiples*/, float /*scale*/, float rounder) {
    return total + (F32(sum) + rounder);
  }
};

template <Format F>
using PlainDot = std::conditional_t<layout_of(F).nested, NestedByteDot, ByteDot>;

template <Format F>
using SignedDot =
    std::conditional_t<(layout_of(F).center() > 63), Centered<PlainDot<F>>, PlainDot<F>>;

template <Format F>
using UnsignedDot =
    std::conditional_t<F == Format::q2_k || F == Format::q3_k, FoldedDot, PlainDot<F>>;

template <Format F>
using CodeDot = std::conditional_t<kByteDotIsSigned, SignedDot<F>, UnsignedDot<F>>;

#endif

template <Format F>
using DotOf = std::conditional_t<layout_of(F).quantized, CodeDot<F>, FloatDot>;

}  // namespace
}  // namespace tokenmill
