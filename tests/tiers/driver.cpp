// Runs every kernel of one tier on seeded inputs, and prints the results for comparison with
// another's. Each result is a line "name count", and then that many floats.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "../../csrc/program.h"

namespace tokenmill {

extern const Kernels kernels_under_test;

namespace {

constexpr int kTokens = 150;
using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

std::mt19937 random_bits(1);
Device device(kernels_under_test, 3);

Floats random_floats(size_t count) {
  Floats values(count);
  for (float& value : values) value = float(int(random_bits() % 20001) - 10000) / 7001;
  return values;
}

void print(const std::string& name, const Floats& values) {
  std::printf("%s %zu\n", name.c_str(), values.size());
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

struct Packed {
  Bytes bytes;
  Matrix matrix;

  Packed(const void* from, Format source, Format format, int outputs, int inputs)
      : matrix{nullptr, format, outputs, inputs} {
    bytes.resize(matrix.bytes());
    matrix.data = bytes.data();
    const Floats importance(round_up(inputs, kGroup), 1);
    device.kernels.pack(device.workspace, static_cast<const uint8_t*>(from), source,
                        importance.data(), matrix, bytes.data());
  }
};

// A program whose inputs are random tables, in which token i stands for row i.
struct Rig {
  Program program{device, kTokens};
  std::vector<Packed> tables;
  bool is_recurrent = false;
  const Adapter* adapter = nullptr;

  Program::TensorId input(int width) {
    tables.emplace_back(random_floats(kTokens * width).data(), Format::f32, Format::f32, kTokens,
                        width);
    const Program::TensorId id = program.tensor(width, false);
    program.embed(tables.back().matrix, Index::token, id);
    return id;
  }

  Floats run(Program::TensorId out, bool in_pieces) {
    Floats values;
    for (int first = 0, size = in_pieces ? 1 : kTokens; first < kTokens;
         first += size, size = size % 11 + 1) {
      Chunk chunk{std::vector<int>(std::min(size, kTokens - first)),
                  first,
                  0,
                  {{9, 3, 0, 7, 1, 8, 2, 6, 4, 5}},
                  {},
                  adapter};
      std::iota(chunk.tokens.begin(), chunk.tokens.end(), first);
      if (is_recurrent && first) chunk.states.push_back({first, 0});
      if (is_recurrent) chunk.states.push_back({first + int(chunk.tokens.size()), 0});
      program.run({chunk});
      const Rows rows = program.rows(out);
      for (int r = 0; r < rows.count; ++r)
        values.insert(values.end(), rows[r], rows[r] + rows.width);
    }
    return values;
  }

  void report(const std::string& name, Program::TensorId out) {
    print(name, run(out, false));
    print("pieces/" + name, run(out, true));
  }
};

void test_linear(const std::string& name, const Matrix& matrix) {
  Rig rig;
  const Program::TensorId out = rig.program.tensor(matrix.outputs, false);
  const Floats bias = random_floats(matrix.outputs);
  rig.program.linear(rig.input(matrix.inputs), {{{matrix, bias}, out}});
  rig.report(name, out);
}

void test_adapter(bool is_narrow) {
  constexpr int kOutputs = 70, kInputs = 75, kRank = 6;
  const Packed base(random_floats(kOutputs * kInputs).data(), Format::f32, Format::f32, kOutputs,
                    kInputs);
  const Packed lora_a(random_floats(kRank * kInputs).data(), Format::f32, Format::f32, kRank,
                      kInputs);
  std::vector<uint32_t> words(round_up(kOutputs, kGroup) * kRank / (is_narrow ? 2 : 1));
  for (uint32_t& word : words) word = (random_bits() & 0x80ff80ff) | 0x3f003f00;

  Rig rig;
  const Program::TensorId out = rig.program.tensor(kOutputs, false);
  const size_t site = rig.program.linear(rig.input(kInputs), {{{base.matrix, {}}, out}});
  Adapter adapter{&rig.program, {}};
  rig.program.adapt(adapter, site, {lora_a.matrix, {words.data(), kRank, is_narrow}}, words.size());
  rig.adapter = &adapter;
  rig.report("adapter" + std::to_string(is_narrow), out);
}

void test_formats() {
  constexpr int kOutputs = 21;
  for (int index = 0; index < kFormats; ++index) {
    const Layout layout = layout_of(Format(index));
    const int inputs = layout.quantized ? 512 : 75;
    // Any bytes are valid weights, once the odd ones are kept from making a float huge or NaN.
    Bytes stored(kOutputs * inputs / layout.stored_weights() * layout.stored_bytes());
    for (size_t i = 0; i < stored.size(); ++i)
      stored[i] = uint8_t(random_bits() & (i % 2 ? 0xbf : 0xff));
    if (layout.has_exponent_scale) {
      for (size_t i = 0; i < stored.size(); i += layout.stored_bytes()) stored[i] = 120 + i % 9;
    }
    test_linear("linear" + std::to_string(index),
                Packed(stored.data(), Format(index), Format(index), kOutputs, inputs).matrix);
  }
  for (const Format format : {Format::q8_0, Format::q4_k, Format::q5_k}) {
    const Packed packed(random_floats(kOutputs * 300).data(), Format::f32, format, kOutputs, 300);
    print("exact/quantized" + std::to_string(int(format)),
          Floats(packed.bytes.begin(), packed.bytes.end()));
  }
}

void test_attention(KvType type, int group, int head_dim, int window, int latent_dim) {
  const size_t stride = 4 * kv_half_bytes(type, head_dim);
  Bytes pool(10 * stride, 0xff);
  const KvLayer cache{pool.data(), stride, 10, type, 2, head_dim, 0, window, latent_dim};
  Rig rig;
  const auto keys = rig.input(2 * head_dim), values = rig.input(2 * head_dim);
  const auto queries = rig.input(2 * group * head_dim),
             out = rig.program.tensor(2 * group * cache.value_dim(), false);
  rig.program.store_kv(keys, values, cache);
  rig.program.attend(queries, cache, 0.4f, window ? 2 : 0, random_floats(window ? 2 * group : 0),
                     out);
  rig.report("attend" + std::to_string(int(type)) + "x" + std::to_string(head_dim), out);
}

void test_sparse_attention(KvType type) {
  constexpr int kDim = 20, kIndexDim = 18;
  const size_t stride = 4 * kv_half_bytes(type, kDim);
  Bytes pool(10 * stride, 0xff);
  const KvLayer cache{pool.data(), stride, 10, type, 2, kDim};
  KvLayer index{nullptr, 0, 10, KvType::f32, 1, kIndexDim};
  index.compress_ratio = 4;
  Bytes index_pool(10 * (index.block_stride = index.head_bytes()), 0xff);
  index.data = index_pool.data();
  Rig rig;
  const auto keys = rig.input(2 * kDim), values = rig.input(2 * kDim),
             queries = rig.input(6 * kDim);
  const auto index_keys = rig.input(kIndexDim), index_queries = rig.input(5 * kIndexDim);
  const auto out = rig.program.tensor(6 * kDim, false);
  rig.program.store_kv(keys, values, cache);
  rig.program.store_kv(index_keys, index_keys, index);
  rig.program.attend_sparse(queries, cache, 0.4f, index_queries, index, 33, out);
  rig.report("attend" + std::to_string(int(type)) + "xsparse", out);
}

void test_recurrence(bool is_mamba) {
  const RecurrentHeads heads{2, 12, 4, 42, false};
  Floats history(6 * round_up(heads.channels(), kGroup), NAN), matrices(heads.state_floats(), NAN);
  const auto state_in = [](Floats& pool) {
    return StateLayer{reinterpret_cast<uint8_t*>(pool.data()), 0, 1, pool.size()};
  };
  Rig rig;
  rig.is_recurrent = true;
  const auto qkv = rig.input(heads.channels()), dt = rig.input(4), beta = rig.input(4);
  const auto mixed = rig.program.tensor(heads.channels(), false);
  const auto out = rig.program.tensor(4 * 42, false);
  const Floats weights = random_floats(heads.channels() * 4),
               bias = random_floats(heads.channels());
  const Floats dt_bias = random_floats(4), skip = random_floats(is_mamba ? 4 : 0);
  rig.program.convolve(qkv, state_in(history), weights, bias, is_mamba ? 2 : 1, true, mixed);
  rig.program.recur(mixed, dt, is_mamba ? std::nullopt : std::optional(beta), state_in(matrices),
                    heads, Floats(4, 0.2f), dt_bias, skip, {0.1f, 2}, out);
  rig.report(is_mamba ? "mamba" : "delta_rule", out);
}

void test_streams() {
  constexpr int kWidth = 21;
  Rig rig;
  const auto x = rig.input(3 * kWidth), y = rig.input(3 * kWidth);
  const auto mixed = rig.program.tensor(kWidth, false), scores = rig.program.tensor(3, false);
  const auto sum = rig.program.tensor(3 * kWidth, false),
             out = rig.program.tensor(3 * kWidth, false);
  rig.program.mix_streams(x, y, mixed);
  rig.program.dot_by_head(x, y, scores);
  rig.program.add_to_streams(x, mixed, scores, sum);
  rig.program.activate(scores, {Function::signed_sqrt, 0.2f, 0}, sum, out);
  rig.report("streams", out);
}

void test_experts() {
  constexpr int kWidth = 20, kExperts = 3;
  std::vector<Packed> packed;
  std::vector<Expert> experts;
  for (int i = 0; i < kExperts; ++i) {
    packed.emplace_back(random_floats(kWidth * kWidth).data(), Format::f32, Format::f32, kWidth,
                        kWidth);
    const Weights weights{packed.back().matrix, random_floats(kWidth)};
    experts.push_back({weights, weights, weights});
  }
  Rig rig;
  const auto x = rig.input(kWidth), scores = rig.input(kExperts);
  const auto scratch = rig.program.tensor(2 * 3 * kGroup, false),
             out = rig.program.tensor(kWidth, false);
  const Routing routing{2, false, true, 1, 1, 1, Floats(kExperts), Floats(kExperts, 1)};
  rig.program.experts(x, scores, experts, routing, {Function::clamped_silu, 1.7f, 2}, scratch, out);
  rig.report("experts", out);
}

void test_rows() {
  constexpr int kWidth = 66;
  Rig rig;
  const auto x = rig.input(kWidth), y = rig.input(kWidth), angles = rig.program.tensor(18, false);
  const auto a = rig.program.tensor(kWidth, false), b = rig.program.tensor(kWidth, false);
  const Floats weight = random_floats(22), bias = random_floats(22);  // arguments have no order
  rig.program.normalize(x, 22, weight, bias, 1e-5f, true, a);
  rig.program.activate(a, {Function::gelu_tanh, 0, 0}, y, b);
  rig.program.add(b, x, 0.5f, a);
  rig.program.rotary_angles(random_floats(9), {}, 1, 0.1f, 4, angles);
  rig.program.rotate(a, angles, 22, b);
  rig.report("rows", b);

  Floats logits = random_floats(2016), weights(2016);
  const float peak = device.kernels.maximum(logits.data(), 2001);
  const double total = device.kernels.exponentiate(logits.data(), 2001, peak, 3, weights.data());
  print("weights", weights);
  print("total", {float(total)});
  logits[77] = NAN;
  print("exact/peak", {peak, float(std::isnan(device.kernels.maximum(logits.data(), 2001)))});
}

}  // namespace
}  // namespace tokenmill

int main() {
  using namespace tokenmill;
  test_formats();
  for (bool is_narrow : {false, true}) test_adapter(is_narrow);
  for (const KvType type : {KvType::f32, KvType::f16, KvType::i16, KvType::u8}) {
    test_attention(type, 1, 64, 0, 0);
    test_attention(type, 3, 20, 37, 0);
    test_attention(type, 2, 44, 0, 35);
    test_sparse_attention(type);
  }
  for (bool is_mamba : {false, true}) test_recurrence(is_mamba);
  test_streams();
  test_experts();
  test_rows();
}
