// Defines the memory layouts of weights and of the KV cache, which are the same on every tier.
#pragma once

#include <algorithm>
#include <array>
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
// iq2 and iq1 each hold all the types whose names start so. GGUF has no fp4_16, which holds NVFP4:
// 4-bit floats with an f16 scale for every 16.
// clang-format off
enum class Format {
  f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, mxfp4, fp4_16,
  q2_k, q3_k, iq4_nl, iq4_xs, iq3_s, iq3_xxs, iq2, iq1
};
// clang-format on
constexpr int kFormats = int(Format::iq1) + 1;

constexpr int kLine = kPanel * 4;  // 32 bits for each output
constexpr int kQuads = kGroup / 4;
constexpr int kGroupsPerHeader = 8;

// Lists the integers that a format's indexes stand for.
using Codebook = std::array<int8_t, 16>;
constexpr Codebook kDoubledFp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr Codebook kIq4 = {-127, -104, -83, -65, -49, -35, -22, -10,
                           1,    13,   25,  38,  53,  69,  89,  113};
// In these, the top bit of an index is the sign.
constexpr Codebook kIq3S = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
constexpr Codebook kIq3Xxs = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
constexpr Codebook kIq2 = {8, 25, 43, 0, -8, -25, -43};
constexpr Codebook kIq1 = {1, 7, 9, 0, -1, -7, -9};

// A quantized weight is scale * (code - center), plus a minimum if it has one. A code is the stored
// bits or, with a codebook, the entry that they index plus the center. So no code is negative.
//
// A group starts with those bits. A quad is four consecutive inputs, one in each byte of a lane,
// and a line is 32 bits for each output.
// - At 8 bits, line q is quad q.
// - At 4 to 6, lines 0 to 3 hold the low nibbles of quads q and q + 4. The lines after them hold
//   the remaining one or two bits, with the first quad's lowest in the byte.
// - At 3, line q of three holds quads q and q + 3 in its low six bits. Above those, lines 0 and 1
//   have the low two bits of quads 6 and 7, and line 2 their top bits.
// - At 2, line q of two holds quads q, q + 2, q + 4 and q + 6.
//
// Then come the scales, and the minimums if any, as an f16 for each output. In a nested format (a
// K-quant) they are bytes, which multiply the f16s in a header that stands before every eight
// groups. Without minimums those bytes are signed, plus 128. At 2 bits, a byte has a scale in its
// low nibble and a minimum in its high one.
struct Layout {
  int bits;
  bool quantized = false;
  bool has_min = false;
  bool nested = false;
  int parts = 1;                    // of a group, each with its own scale
  bool has_exponent_scale = false;  // a byte e, for a scale of 2^(e - 128)
  Codebook codebook = {};
  float unit = 1;            // a further factor of every scale
  bool is_unpacked = false;  // it is given to `pack` with a byte for each index, and not as in GGUF

  constexpr bool has_codebook() const { return codebook != Codebook{}; }
  // Returns the largest magnitude of a code less the center.
  constexpr int reach() const {
    if (has_codebook()) return -std::ranges::min(codebook);
    return has_min ? (1 << bits) - 1 : 1 << (bits - 1);
  }
  constexpr int center() const { return has_min ? 0 : reach(); }
  constexpr int scale_bytes() const { return nested || has_exponent_scale ? 1 : 2; }
  constexpr int code_bytes() const { return bits * kPanel * kGroup / 8; }
  constexpr int header_bytes() const { return nested ? (1 + has_min) * kPanel * 2 : 0; }
  constexpr int fields() const { return quantized ? parts + (has_min && bits > 2) : 0; }
  constexpr int group_bytes() const { return code_bytes() + fields() * kPanel * scale_bytes(); }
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
    if (!nested) return stored_weights() * bits / 8 + fields() * scale_bytes();
    if (is_unpacked) return 2 + kGroupsPerHeader * parts + stored_weights();
    const int multiple_bits = bits == 2 || bits == 6 ? 8 : 6;
    return stored_weights() * bits / 8 + 2 * (1 + has_min) + fields() * multiple_bits;
  }
};

// clang-format off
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
    {.bits = 4, .quantized = true, .has_exponent_scale = true, .codebook = kDoubledFp4},
    {.bits = 4, .quantized = true, .parts = 2, .codebook = kDoubledFp4},
    {.bits = 2, .quantized = true, .has_min = true, .nested = true, .parts = 2},
    {.bits = 3, .quantized = true, .nested = true, .parts = 2},
    {.bits = 4, .quantized = true, .codebook = kIq4},
    {.bits = 4, .quantized = true, .nested = true, .codebook = kIq4},
    {.bits = 4, .quantized = true, .nested = true, .codebook = kIq3S, .is_unpacked = true},
    {.bits = 4, .quantized = true, .nested = true, .codebook = kIq3Xxs, .unit = 0.5f, .is_unpacked = true},
    {.bits = 3, .quantized = true, .nested = true, .parts = 2, .codebook = kIq2, .unit = 0.125f, .is_unpacked = true},
    {.bits = 3, .quantized = true, .nested = true, .parts = 2, .codebook = kIq1, .unit = 0.125f, .is_unpacked = true},
};
// clang-format on

constexpr Layout layout_of(Format format) { return kLayouts[int(format)]; }

// The cache is paged in blocks of 16 tokens. For each layer and head a block holds the keys as
// [dimension][token] and then the values as [token][dimension], so that both of attention's
// products run along lanes. A latent cache holds only keys, whose first dimensions are the values.
// An indexer's cache holds f32 keys, as [group of tokens][dimension].
constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 640;

// The integer types are multiplied two elements at a time, so their keys are [pair of dimensions]
// [token][2] and their values [pair of tokens][dimension][2]. The keys and the values (the two
// "halves") each end with an f32 scale for each token, and in u8 then an f32 offset for each.
enum class KvType { f32, f16, i16, u8 };

constexpr bool is_integer(KvType type) { return type == KvType::i16 || type == KvType::u8; }

constexpr size_t kv_element_bytes(KvType type, int head_dim) {
  const int size = type == KvType::f32 ? 4 : type == KvType::u8 ? 1 : 2;
  return size_t(kBlockTokens) * round_up(head_dim, kPanel) * size;
}

constexpr size_t kv_half_bytes(KvType type, int head_dim) {
  const int factors = type == KvType::u8 ? 2 : type == KvType::i16 ? 1 : 0;
  return kv_element_bytes(type, head_dim) + factors * kBlockTokens * 4;
}

// A recurrence's state is each value head's matrix in strips of columns, as [strip][key dimension]
// [column]. A convolution's is its latest inputs, the oldest first. Both are f32.
constexpr int kStrip = 32;
constexpr int kMaxHistory = 24;

}  // namespace tokenmill
