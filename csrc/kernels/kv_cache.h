// Writes and reads the elements of the paged cache.
#pragma once

#include <vector>

#include "simd.h"

namespace tokenmill {
namespace {

template <KvType T>
using KvElement = std::conditional_t<T == KvType::f32, float,
                                     std::conditional_t<T == KvType::u8, int8_t, int16_t>>;

template <class Visit>
INLINE void with_kv_type(KvType type, const Visit& visit) {
  with_constant<0, int(KvType::u8)>(int(type),
                                    [&]<int I> { visit.template operator()<KvType(I)>(); });
}

template <KvType T>
INLINE F32 load_kv(const uint8_t* half, int index) {
  const uint8_t* at = half + index * sizeof(KvElement<T>);
  return T == KvType::f32 ? load<F32>(at) : load_f16(at);
}

// Loads a vector of an integer half's pairs, from pair number `index` on.
template <KvType T>
INLINE U32 load_kv_pairs(const uint8_t* half, int index) {
  const uint8_t* at = half + index * 2 * sizeof(KvElement<T>);
  return T == KvType::i16 ? load<U32>(at) : load_byte_pairs(at);
}

// An integer element stands for its token's scale times the element, plus any offset.
struct Factors {
  float scale, offset;
};

// Holds a head's values, padded with zeros to whole panels.
struct Head {
  float values[kMaxHeadDim];
  int dim, padded_dim;

  INLINE Head(const float* from, int dim) : dim(dim), padded_dim(round_up(dim, kPanel)) {
    for (int d = 0; d < padded_dim; d += kLanes) {
      store(values + d, first_lanes(load<F32>(from + d), dim - d, 0));
    }
  }

  template <class Integer>
  INLINE void round(float offset, float inverse, Integer* to) const {
    for (int d = 0; d < padded_dim; d += kLanes) {
      store_low_bits(to + d, round_to_int((load<F32>(values + d) - offset) * inverse));
    }
  }
};

// The product of two vectors is at most that of their lengths. So a length, and not a peak, is
// scaled to fit 16 bits: no sum can overflow, and a few large channels cost the rest little.
constexpr float kLargestLength = 32700;

// Every tier adds in the same order and fuses nothing, so that all round a head alike.
INLINE float squared_length(const Head& head, float unit) {
  F32 squares[kPanelVectors]{};
  for (int d = 0; d < head.padded_dim; d += kPanel) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const F32 x = load<F32>(head.values + d + v * kLanes) * unit;
      squares[v] += x * x;
    }
  }
  UNROLL for (int half = kPanelVectors / 2; half; half /= 2) {
    UNROLL for (int v = 0; v < half; ++v) squares[v] += squares[v + half];
  }
  return lane_sum(squares[0]);
}

// Returns the scale for a length whose square a float cannot hold, or NaN if a value is not finite.
__attribute__((noinline)) float extreme_scale(const Head& head) {
  F32 peaks{};
  for (int d = 0; d < head.padded_dim; d += kLanes) {
    peaks = max(peaks, abs(load<F32>(head.values + d)));
  }
  const float peak = max(lane_max(peaks), 1e-30f);
  return __builtin_sqrtf(max(squared_length(head, 1 / peak), 1.0f)) * (peak / kLargestLength);
}

INLINE Factors quantize_head(const Head& head, int16_t* elements) {
  const float square = squared_length(head, 1);
  const bool is_ordinary = square > 1e-30f && square < 1e30f;
  const float scale =
      is_ordinary ? __builtin_sqrtf(square) * (1 / kLargestLength) : extreme_scale(head);
  head.round(0, 1 / scale, elements);
  return {scale, 0};
}

INLINE Factors quantize_head(const Head& head, int8_t* elements) {
  F32 highs = splat(-kInfinity), negated_lows = highs, invalid{};
  for (int d = 0; d < head.dim; d += kLanes) {
    const F32 x = load<F32>(head.values + d);
    highs = max(highs, first_lanes(x, head.dim - d, -kInfinity));
    negated_lows = max(negated_lows, first_lanes(-x, head.dim - d, -kInfinity));
    invalid += x * 0.0f;  // a NaN must not turn into a plausible byte
  }
  const float low = -lane_max(negated_lows), range = lane_max(highs) - low + lane_sum(invalid);
  head.round(low, range > 1e-30f ? 255 / range : 0, elements);
  for (int d = 0; d < head.padded_dim; ++d) elements[d] ^= -128;
  return {range / 255, low + 128 * (range / 255)};
}

// Writes one token's key or value into its half.
template <KvType T, bool kIsKey>
void store_head(const float* from, int head_dim, uint8_t* half, int slot) {
  const Head head(from, head_dim);
  const int padded_dim = head.padded_dim;
  KvElement<T> elements[kMaxHeadDim];
  if constexpr (is_integer(T)) {
    const Factors factors = quantize_head(head, elements);
    uint8_t* const scale = half + kv_element_bytes(T, head_dim) + slot * 4;
    store(scale, factors.scale);
    if (T == KvType::u8) store(scale + kBlockTokens * 4, factors.offset);
  } else if constexpr (T == KvType::f16) {
    for (int d = 0; d < padded_dim; d += kLanes) {
      // A value out of range fails its request as NaN. An infinite key could pass for a masked one.
      const F32 x = load<F32>(head.values + d);
      store_f16(elements + d, abs(x) <= kLargestF16 ? x : splat(kNaN));
    }
  } else {
    std::memcpy(elements, head.values, padded_dim * sizeof(float));
  }
  constexpr int kPair = is_integer(T) ? 2 : 1, kSize = sizeof(KvElement<T>);
  if constexpr (kIsKey) {
    for (int d = 0; d < padded_dim; d += kPair) {
      std::memcpy(half + (d * kBlockTokens + slot * kPair) * kSize, elements + d, kPair * kSize);
    }
  } else if constexpr (T == KvType::i16) {
    // Each lane holds this token's element and its neighbour's.
    typedef uint16_t Elements __attribute__((vector_size(kLanes * kSize)));
    uint8_t* const pairs = half + slot / kPair * padded_dim * sizeof(uint32_t);
    const int shift = slot % kPair * 16;
    for (int d = 0; d < padded_dim; d += kLanes) {
      const U32 shifted = __builtin_convertvector(load<Elements>(elements + d), U32) << shift;
      store(pairs + d * 4, (load<U32>(pairs + d * 4) & ~(0xffffu << shift)) | shifted);
    }
  } else {
    uint8_t* const first = half + (slot / kPair * padded_dim * kPair + slot % kPair) * kSize;
    for (int d = 0; d < padded_dim; ++d) store(first + d * kPair * kSize, elements[d]);
  }
}

// Lays a half of keys out as a half of values, as far as dimension `dims`.
template <KvType T>
void keys_as_values(const uint8_t* keys, int head_dim, int dims, uint8_t* values) {
  using Element = KvElement<T>;
  constexpr int kTile = kPanel * kBlockTokens, kPair = is_integer(T) ? 2 : 1;
  // What moves as one: an element, or two dimensions of two tokens.
  using Square = std::conditional_t<T == KvType::i16, uint64_t, uint32_t>;
  using Unit = std::conditional_t<is_integer(T), Square, Element>;
  constexpr int kSide = kPanel / kPair, kUnits = kSide * kSide, kRounds = is_integer(T) ? 3 : 4;
  for (int first = 0; first < dims; first += kPanel) {
    // A few perfect shuffles transpose a tile, and each is a loop that compilers vectorize.
    Unit tiles[2][kUnits];
    std::memcpy(tiles[0], keys + first / kPanel * kTile * sizeof(Element), sizeof tiles[0]);
    if constexpr (is_integer(T)) {
      constexpr int kBits = 8 * sizeof(Element);
      for (Unit& square : tiles[0]) {  // its second and third elements change places
        const Unit change = (square ^ square >> kBits) & ((Unit{1} << kBits) - 1) << kBits;
        square ^= change | change << kBits;
      }
    }
    UNROLL for (int round = 0; round < kRounds; ++round) {
      for (int i = 0; i < kUnits / 2; ++i) {
        tiles[1 - round % 2][2 * i] = tiles[round % 2][i];
        tiles[1 - round % 2][2 * i + 1] = tiles[round % 2][i + kUnits / 2];
      }
    }
    for (int row = 0; row < kSide; ++row) {
      std::memcpy(values + (row * round_up(head_dim, kPanel) + first) * kPair * sizeof(Element),
                  tiles[kRounds % 2] + row * kSide, kSide * sizeof(Unit));
    }
  }
  const size_t factors = kv_element_bytes(T, head_dim);
  std::memcpy(values + factors, keys + factors, kv_half_bytes(T, head_dim) - factors);
}

// Copies the keys and values of kTokens tokens, which start at an even slot, between two heads'
// blocks.
template <KvType T, int kTokens>
void copy_tokens(const uint8_t* from, int from_slot, uint8_t* to, int to_slot, int head_dim) {
  constexpr int kPair = is_integer(T) ? 2 : 1, kSize = sizeof(KvElement<T>),
                kKeyBytes = kPair * kSize;
  const int padded_dim = round_up(head_dim, kPanel), value_bytes = padded_dim * kSize;
  const size_t half_bytes = kv_half_bytes(T, head_dim);
  for (int line = 0; line < padded_dim / kPair * kBlockTokens; line += kBlockTokens) {
    std::memcpy(to + (line + to_slot) * kKeyBytes, from + (line + from_slot) * kKeyBytes,
                kTokens * kKeyBytes);
  }
  std::memcpy(to + half_bytes + to_slot * value_bytes, from + half_bytes + from_slot * value_bytes,
              kTokens * value_bytes);
  for (size_t at = kv_element_bytes(T, head_dim); at < half_bytes; at += kBlockTokens * 4) {
    for (const size_t factors : {at, at + half_bytes}) {
      std::memcpy(to + factors + to_slot * 4, from + factors + from_slot * 4, kTokens * 4);
    }
  }
}

void store_kv(Workspace& workspace, Rows keys, Rows values, std::span<const Span> spans,
              const KvLayer& cache) {
  // A block has one writer, since neighbouring tokens' values share words. So where a sequence has
  // several spans, which follow each other, a run goes on from one into the next.
  struct Run {
    int block, first_slot, first_row, count;
  };
  std::vector<Run> runs;
  for (const Span& span : spans) {
    for (int i = 0; i < span.count;) {
      const int position = span.first_position + i, slot = position % kBlockTokens;
      const int block = span.tables[cache.table][position / kBlockTokens];
      const int count = min(kBlockTokens - slot, span.count - i);
      if (!runs.empty() && runs.back().block == block &&
          runs.back().first_slot + runs.back().count == slot) {
        runs.back().count += count;
      } else {
        runs.push_back({block, slot, span.first_row + i, count});
      }
      i += count;
    }
  }
  const int dim = cache.head_dim, rows_each = ceil_div(keys.count, int(runs.size()));
  with_kv_type(cache.type, [&]<KvType T> {
    for_rows(workspace, int(runs.size()), 2 * rows_each * keys.width, [&](int index) {
      const Run& run = runs[index];
      for (int head = 0; head < cache.heads; ++head) {
        uint8_t* half = cache.keys(run.block, head);
        for (int i = 0; i < run.count; ++i) {
          const int row = run.first_row + i, slot = run.first_slot + i;
          store_head<T, true>(keys[row] + head * dim, dim, half, slot);
          if (cache.latent_dim) continue;
          store_head<T, false>(values[row] + head * dim, dim, half + cache.half_bytes(), slot);
        }
      }
    });
  });
}

}  // namespace
}  // namespace tokenmill
