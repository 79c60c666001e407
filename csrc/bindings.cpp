// The Python module. Memory that Python lends is measured here before any view is made of it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "sampler.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
using TensorId = Program::TensorId;

std::vector<float> copy_of(const Floats& values) {
  return {values.data(), values.data() + values.size()};
}

Matrix shape_of(Format format, int outputs, int inputs) {
  require(outputs > 0 && inputs > 0 && outputs <= 1 << 24 && inputs <= 1 << 24,
          "matrix shape out of range");
  return {nullptr, format, outputs, inputs};
}

void bind_weights(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("q8_0", Format::q8_0)
      .value("q4_0", Format::q4_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k);

  module.def("packed_bytes", [](Format format, int outputs, int inputs) {
    return shape_of(format, outputs, inputs).bytes();
  });

  module.def("format_bits", [](Format format) { return layout_of(format).bits; });

  module.def(
      "pack",
      [](Device& device, const ConstBytes& from, Format source, int outputs,
         const Floats& importance, Format format, const Bytes& to) {
        const Matrix shape =
            shape_of(format, outputs, int(std::min<size_t>(importance.size(), INT32_MAX)));
        const Layout layout = layout_of(source);
        const bool has_quantizer =
            format == Format::q8_0 || format == Format::q4_k || format == Format::q5_k;
        require(format == source || (has_quantizer && !layout.quantized),
                "no conversion between these formats");
        const size_t row_bytes =
            size_t(shape.inputs) / layout.stored_weights() * layout.stored_bytes();
        require(shape.inputs % layout.stored_weights() == 0 && from.size() == outputs * row_bytes &&
                    to.size() == shape.bytes(),
                "buffer sizes do not match the shape");
        std::vector<float> padded = copy_of(importance);
        padded.resize(round_up(shape.inputs, kGroup));
        const std::scoped_lock lock(device.mutex);
        device.kernels.pack(device.workspace, from.data(), source, padded.data(), shape, to.data());
      },
      "device"_a, "source"_a, "source_format"_a, "outputs"_a, "importance"_a, "format"_a,
      "packed"_a.noconvert(), ReleaseGil());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const ConstBytes& packed, Format format, int outputs, int inputs) {
            require(packed.size() == shape_of(format, outputs, inputs).bytes(),
                    "buffer size does not match the shape");
            new (self) Matrix{packed.data(), format, outputs, inputs};
          },
          "packed"_a.noconvert(), "format"_a, "outputs"_a, "inputs"_a, nb::keep_alive<1, 2>());
}

size_t kv_layer_bytes(KvType type, int heads, int head_dim) {
  require(heads > 0 && heads <= 1 << 12 && head_dim > 0 && head_dim <= kMaxHeadDim,
          "attention heads out of range");
  return 2 * heads * kv_half_bytes(type, head_dim);
}

void bind_cache(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  nb::enum_<KvType>(module, "KvType")
      .value("f32", KvType::f32)
      .value("f16", KvType::f16)
      .value("u8", KvType::u8);
  module.def("kv_layer_bytes", &kv_layer_bytes);

  nb::class_<KvLayer>(module, "KvLayer")
      .def(
          "__init__",
          [](KvLayer* self, const Bytes& pool, size_t block_stride, size_t offset, KvType type,
             int heads, int head_dim) {
            require(offset < block_stride &&
                        kv_layer_bytes(type, heads, head_dim) <= block_stride - offset,
                    "the layer does not fit in a block");
            const int blocks = int(std::min<size_t>(pool.size() / block_stride, INT32_MAX));
            new (self) KvLayer{pool.data() + offset, block_stride, blocks, type, heads, head_dim};
          },
          "pool"_a.noconvert(), "block_stride"_a, "offset"_a, "type"_a, "heads"_a, "head_dim"_a,
          nb::keep_alive<1, 2>());
}

void bind_program(nb::module_& module) {
  using Target = std::tuple<Matrix, Floats, TensorId>;
  using ChunkFields = std::tuple<std::vector<int>, int, int, std::vector<int>>;

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, int>(), nb::keep_alive<1, 2>())
      .def("tensor", &Program::tensor)
      .def("embed", &Program::embed, nb::keep_alive<1, 2>())
      .def(
          "linear",
          [](Program& self, TensorId x, const std::vector<Target>& given) {
            std::vector<Program::LinearTarget> targets;
            for (const auto& [matrix, bias, out] : given)
              targets.push_back({matrix, copy_of(bias), out});
            self.linear(x, std::move(targets));
          },
          nb::keep_alive<1, 3>())
      .def("rms_norm", [](Program& self, TensorId x, const Floats& weight, float epsilon,
                          TensorId out) { self.rms_norm(x, copy_of(weight), epsilon, out); })
      .def("add", &Program::add)
      .def("silu_gate", &Program::silu_gate)
      .def("rotary_angles",
           [](Program& self, const Floats& frequencies, float magnitude, TensorId out) {
             self.rotary_angles(copy_of(frequencies), magnitude, out);
           })
      .def("rotate", &Program::rotate)
      .def("store_kv", &Program::store_kv, nb::keep_alive<1, 4>())
      .def("attend", &Program::attend, nb::keep_alive<1, 3>())
      .def("select_outputs", &Program::select_outputs)
      .def(
          "run",
          [](Program& self, std::vector<ChunkFields> given) {
            std::vector<Chunk> chunks;
            for (auto& [tokens, first_position, outputs, blocks] : given) {
              chunks.push_back({std::move(tokens), first_position, outputs, std::move(blocks)});
            }
            self.run(chunks);
          },
          ReleaseGil())
      .def("interrupt", &Program::interrupt)
      .def(
          "view",
          [](Program& self, TensorId id) {
            const Rows rows = self.rows(id);
            return nb::ndarray<nb::numpy, float, nb::ndim<2>>(
                rows.data, {size_t(rows.count), size_t(rows.width)}, {}, {rows.stride, 1});
          },
          nb::rv_policy::reference_internal);
}

void bind_sampler(nb::module_& module) {
  using Ids = std::vector<int>;
  using Scores = std::vector<std::pair<int, float>>;
  using DrawFields = std::tuple<int, const Sampling*, int, int, int, Ids, Ids, int>;

  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<float, float, float, int, float, float, float, Scores, uint64_t, int>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "repetition_penalty"_a,
           "presence_penalty"_a, "frequency_penalty"_a, "logit_bias"_a, "seed"_a, "choice"_a);

  module.def(
      "sample",
      [](Program& program, TensorId logits, std::vector<DrawFields> given) {
        std::vector<Draw> draws;
        for (DrawFields& fields : given)
          draws.push_back(std::make_from_tuple<Draw>(std::move(fields)));
        std::vector<std::tuple<int, float, int, Scores>> results;
        for (Drawn& drawn : sample(program.device(), program.rows(logits), draws)) {
          results.emplace_back(drawn.token, drawn.logprob, drawn.rank, std::move(drawn.top));
        }
        return results;
      },
      "program"_a, "logits"_a, "draws"_a.none(), ReleaseGil());
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) {
  using namespace tokenmill;
  nb::set_leak_warnings(false);  // an engine that is still open at exit is no leak
  module.def("supported_tiers", &supported_tiers);
  nb::class_<Device>(module, "Device")
      .def("__init__", [](Device* self, const std::string& tier, int threads) {
        require(threads > 0, "threads must be positive");
        new (self) Device(kernels_of(tier), threads);
      });
  module.def(
      "read_memory",
      [](Device& device, const ConstBytes& memory) {
        const std::scoped_lock lock(device.mutex);
        return device.kernels.read_memory(device.workspace, memory.data(), memory.size());
      },
      ReleaseGil());
  bind_weights(module);
  bind_cache(module);
  bind_program(module);
  bind_sampler(module);
}
