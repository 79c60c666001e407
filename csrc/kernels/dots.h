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
  static constexpr int kTileRows = min(kAccumulators / kPanelVectors, 8);

  static INLINE Sum step(Sum sum, U32 weights, U32 input) {
    return multiply_add(F32(weights), F32(input), sum);
  }
};

// Integer sums are exact. They start from minus the codes' center times the inputs' sum, which lets
// the codes stay unsigned at no cost. `start` gets that sum in two halves: over the first two
// inputs of every four, and over the last two.
struct IntegerDot {
  using Input = int8_t;
  using Sum = I32;
  static constexpr int kSteps = kGroup / 4;
  static constexpr int kTileRows = min(kAccumulators * 2 / 3 / kPanelVectors, 8);

  static INLINE I32 arrange(I32 inputs) { return inputs; }
  static INLINE U32 operand(U32 codes, int /*step*/) { return codes; }
  static INLINE int32_t start(int center, int first, int last) { return -center * (first + last); }
  // Returns the sum times the inputs' scale. `rounder` is the scale times -kRounder.
  static INLINE F32 finish(Sum sum, float scale, float /*rounder*/) {
    return to_float(sum) * scale;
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
  static INLINE U32 operand(U32 codes, int step) {
    using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));
    return step % 2 ? U32(U16(codes) >> 8) : codes & 0x00ff00ff;
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_words(sum, codes, inputs); }
};

// Codes of up to 6 bits are summed in 16-bit halves of a lane. A half may wrap on the way, but with
// the center taken off it ends within 16 * 16 * 127, or 8 * 32 * 127 where a group has two parts.
struct NarrowDot : IntegerDot {
  static INLINE int32_t start(int center, int first, int last) {
    return int32_t(uint16_t(-center * first) | uint32_t(-center * last) << 16);
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_pairs(sum, codes, inputs); }
  static INLINE F32 finish(Sum sum, float scale, float rounder) {
    return IntegerDot::finish(add_halves(sum), scale, rounder);
  }
};

template <int kBits>
using CodeDot = std::conditional_t<kBits == 8, WordDot, NarrowDot>;

#else

// A sum stays below 2^22. Started from the bits of kRounder, it needs no conversion: it reads as
// the float kRounder + sum, and one fused multiply-add both scales it and takes kRounder off.
struct ByteDot : IntegerDot {
  static INLINE int32_t start(int center, int first, int last) {
    return std::bit_cast<int32_t>(kRounder) + IntegerDot::start(center, first, last);
  }
  static INLINE F32 finish(Sum sum, float scale, float rounder) {
    if (!kFusesMultiplyAdd) return (F32(sum) - kRounder) * scale;
    return multiply_add(F32(sum), splat(scale), splat(rounder));
  }
  static INLINE Sum step(Sum sum, U32 codes, U32 inputs) { return dot_bytes(sum, codes, inputs); }
};

// Where both factors of the byte product are signed, 8-bit codes lose their center beforehand.
struct SignedByteDot : ByteDot {
  static INLINE U32 operand(U32 codes, int /*step*/) { return codes ^ 0x80808080; }
  static INLINE int32_t start(int /*center*/, int /*first*/, int /*last*/) {
    return ByteDot::start(0, 0, 0);
  }
};

template <int kBits>
using CodeDot = std::conditional_t<kBits == 8 && kByteDotIsSigned, SignedByteDot, ByteDot>;

#endif

template <Format F>
using DotOf = std::conditional_t<layout_of(F).quantized, CodeDot<layout_of(F).bits>, FloatDot>;

}  // namespace
}  // namespace tokenmill
