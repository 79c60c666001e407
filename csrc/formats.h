// Defines the memory layouts of weights and of the KV cache, which are the same on every tier.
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
// GGUF has no fp4_16, which holds NVFP4: 4-bit floats with an f16 scale for every 16.
enum class Format { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, mxfp4, fp4_16 };
constexpr int kFormats = int(Format::fp4_16) + 1;

constexpr int kLine = kPanel * 4;  // 32 bits for each output
constexpr int kQuads = kGroup / 4;
constexpr int kGroupsPerHeader = 8;

// A quantized weight is scale * (code - 2^(bits-1)), or scale * code + min if it has a minimum.
//
// A group starts with its unsigned codes. A quad is four consecutive inputs, one in each byte of a
// lane, and a line is 32 bits for each output. At 8 bits, line q is quad q. Below that, lines 0 to
// 3 hold the low nibbles of quads q and q
// + 4, and the lines after them the remaining one or two bits, with the first quad's lowest in the
// byte.
//
// Then come the scales, and the minimums if any, as an f16 for each output. In a nested format (a
// K-quant) they are bytes, which multiply the f16s in a header that stands before every eight
// groups.
struct Layout {
  int bits;
  bool quantized = false;
  bool has_min = false;
  bool nested = false;
  int parts = 1;        // of a group, each with its own scale; nested, those are signed, plus 128
  bool is_fp4 = false;  // a nibble is an E2M1 float, and its code is twice that, plus the center
  bool has_exponent_scale = false;  // a byte e, for a scale of 2^(e - 128)

  constexpr int center() const { return is_fp4 ? 16 : 1 << (bits - 1); }
  constexpr int scale_bytes() const { return nested || has_exponent_scale ? 1 : 2; }
  constexpr int code_bytes() const { return bits * kPanel * kGroup / 8; }
  constexpr int header_bytes() const { return nested ? (1 + has_min) * kPanel * 2 : 0; }
  constexpr int group_bytes() const {
    return code_bytes() + (quantized ? (parts + has_min) * kPanel * scale_bytes() : 0);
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
    const int fields = nested ? (has_min ? 16 : 18) : quantized * (parts + has_min) * scale_bytes();
    return stored_weights() * bits / 8 + fields;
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
      {.bits = 4, .quantized = true, .is_fp4 = true, .has_exponent_scale = true},
      {.bits = 4, .quantized = true, .parts = 2, .is_fp4 = true},
  };
  return kLayouts[int(format)];
}

// The cache is paged in blocks of 16 tokens. For each layer and head a block holds the keys as
// [dimension][token] and then the values as [token][dimension], so that both of attention's
// products run along lanes. A latent cache holds only keys, whose first dimensions are the values.
constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 640;

// In u8, the keys and the values (the two "halves") each end with an f32 scale for each token and
// then an f32 minimum for each.
enum class KvType { f32, f16, u8 };

constexpr size_t kv_element_bytes(KvType type, int head_dim) {
  const int size = type == KvType::f32 ? 4 : type == KvType::f16 ? 2 : 1;
  return size_t(kBlockTokens) * round_up(head_dim, kPanel) * size;
}

constexpr size_t kv_half_bytes(KvType type, int head_dim) {
  return kv_element_bytes(type, head_dim) + (type == KvType::u8 ? 2 * kBlockTokens * 4 : 0);
}

// A DeltaNet layer's state is the convolution's last inputs, and then each value head's matrix in
// strips of columns, as [strip][key dimension][column]. All of it is f32.
constexpr int kStrip = 32;
constexpr int kMaxTaps = 8;

}  // namespace tokenmill
