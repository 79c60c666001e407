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

// The quantized formats hold the same numbers as GGUF's types of the same names, in another order.
enum class Format { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k };
constexpr int kFormats = int(Format::q6_k) + 1;

constexpr int kLine = kPanel * 4;  // 32 bits for each output
constexpr int kQuads = kGroup / 4;
constexpr int kGroupsPerHeader = 8;

// A quantized weight is scale * (code - 2^(bits-1)) or, where there is a minimum, scale * code +
// min.
//
// A group starts with its unsigned codes, a byte position for each of four consecutive inputs: a
// quad. At 8 bits, line q is quad q. Below that, lines 0 to 3 hold the low nibbles of quads q and q
// + 4, and the lines after them the remaining one or two bits, with the first quad's lowest in the
// byte.
//
// Then come the scales, and the minimums if any, as an f16 for each output. In a nested format they
// are bytes, which multiply the f16s in a header that stands before every eight groups.
struct Layout {
  int bits;
  bool quantized = false;
  bool has_min = false;
  bool nested = false;
  int parts = 1;  // of a group, each with its own scale; then the scale bytes are signed, plus 128

  constexpr int center() const { return 1 << (bits - 1); }
  constexpr int code_bytes() const { return bits * kPanel * kGroup / 8; }
  constexpr int header_bytes() const { return nested ? (1 + has_min) * kPanel * 2 : 0; }
  constexpr int group_bytes() const {
    return code_bytes() + (quantized ? (parts + has_min) * kPanel * (nested ? 1 : 2) : 0);
  }
  constexpr size_t header_offset(unsigned group) const {
    return size_t(group / kGroupsPerHeader) * (header_bytes() + kGroupsPerHeader * group_bytes());
  }
  constexpr size_t group_offset(unsigned group) const {
    return size_t(group) * group_bytes() + size_t(group / kGroupsPerHeader + 1) * header_bytes();
  }
  constexpr size_t panel_bytes(int inputs) const {
    return group_offset(ceil_div(inputs, kGroup) - 1) + group_bytes();
  }

  // A checkpoint keeps a row as blocks of this many weights and bytes.
  constexpr int stored_weights() const { return nested ? 256 : quantized ? kGroup : 1; }
  constexpr int stored_bytes() const {
    const int scale_bytes = nested ? (has_min ? 16 : 18) : quantized ? 2 * (1 + has_min) : 0;
    return stored_weights() * bits / 8 + scale_bytes;
  }
};

constexpr Layout layout_of(Format format) {
  constexpr Layout kLayouts[kFormats] = {
      {.bits = 32},
      {.bits = 16},
      {.bits = 16},
      {.bits = 8, .quantized = true},
      {.bits = 4, .quantized = true},
      {.bits = 4, .quantized = true, .has_min = true},
      {.bits = 5, .quantized = true},
      {.bits = 5, .quantized = true, .has_min = true},
      {.bits = 4, .quantized = true, .has_min = true, .nested = true},
      {.bits = 5, .quantized = true, .has_min = true, .nested = true},
      {.bits = 6, .quantized = true, .nested = true, .parts = 2},
  };
  return kLayouts[int(format)];
}

// The cache is paged in blocks of 16 tokens. For each layer and head a block holds the keys as
// [dimension][token] and then the values as [token][dimension], so that both of attention's
// products run along lanes.
constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 512;

// In u8, each half ends with an f32 scale for each token and then an f32 minimum for each.
enum class KvType { f32, f16, u8 };

constexpr size_t kv_element_bytes(KvType type, int head_dim) {
  const int size = type == KvType::f32 ? 4 : type == KvType::f16 ? 2 : 1;
  return size_t(kBlockTokens) * round_up(head_dim, kPanel) * size;
}

constexpr size_t kv_half_bytes(KvType type, int head_dim) {
  return kv_element_bytes(type, head_dim) + (type == KvType::u8 ? 2 * kBlockTokens * 4 : 0);
}

}  // namespace tokenmill
