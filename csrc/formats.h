// How weights and the KV cache lie in memory. The layouts are the same on every tier.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// A matrix is cut into panels of 16 outputs, and a panel into groups of 32 inputs. Within a group
// the outputs are interleaved 32 bits at a time, so each vector lane owns one output and no sum
// ever crosses lanes. Both dimensions are padded with zeros.
constexpr int kPanel = 16;
constexpr int kGroup = 32;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

enum class Format { f32, f16, bf16, q8_0 };
constexpr int kFormats = int(Format::q8_0) + 1;

// A quantized group is its unsigned codes, four consecutive inputs to a lane, and then an f16 scale
// for each output. A weight is scale * (code - zero).
struct Layout {
  int bits;
  bool quantized = false;

  constexpr int zero() const { return 1 << (bits - 1); }
  constexpr int code_bytes() const { return bits * kPanel * kGroup / 8; }
  constexpr int group_bytes() const { return code_bytes() + (quantized ? 2 * kPanel : 0); }
  constexpr size_t group_offset(int group) const { return size_t(group) * group_bytes(); }
  constexpr size_t panel_bytes(int inputs) const { return group_offset(ceil_div(inputs, kGroup)); }
};

constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::f32:
      return {.bits = 32};
    case Format::f16:
    case Format::bf16:
      return {.bits = 16};
    case Format::q8_0:
      return {.bits = 8, .quantized = true};
  }
  return {};
}

// The cache is paged in blocks of 16 tokens. For each layer and head a block holds the keys as
// [dimension][token] and then the values as [token][dimension], so that both of attention's
// products run along lanes.
constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 512;

enum class KvType { f32, f16 };

constexpr size_t kv_half_bytes(KvType type, int head_dim) {
  return size_t(kBlockTokens) * round_up(head_dim, kPanel) * (type == KvType::f32 ? 4 : 2);
}

}  // namespace tokenmill
