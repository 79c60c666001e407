// Defines the Python module. The size of every buffer from Python is checked here before its use.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "exit_deadline.h"
#include "ngram_index.h"
#include "program.h"
#include "sampler_bindings.h"
#include "scattered_read.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Words = nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Offsets = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
using TensorId = Program::TensorId;

std::vector<float> copy_of(const Floats& values) {
  return {values.data(), values.data() + values.size()};
}

nb::ndarray<nb::numpy, float, nb::ndim<2>> view_of(Rows rows) {
  return {rows.data, {size_t(rows.count), size_t(rows.width)}, {}, {rows.stride, 1}};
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
      .value("q6_k", Format::q6_k)
      .value("mxfp4", Format::mxfp4)
      .value("fp4_16", Format::fp4_16)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("iq3_s", Format::iq3_s)
      .value("iq3_xxs", Format::iq3_xxs)
      .value("iq2", Format::iq2)
      .value("iq1", Format::iq1);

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

// A layer's shape is known first, so that the pool can be sized. It is then placed in the pool.
void bind_caches(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("GROUP") = kGroup;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  nb::enum_<KvType>(module, "KvType")
      .value("f32", KvType::f32)
      .value("f16", KvType::f16)
      .value("i16", KvType::i16)
      .value("u8", KvType::u8);

  static constexpr auto count_units = [](const Bytes& pool, size_t stride, size_t offset,
                                         size_t bytes) {
    require(offset < stride && bytes <= stride - offset && stride <= pool.size() &&
                (reinterpret_cast<uintptr_t>(pool.data()) | stride | offset) % sizeof(float) == 0,
            "the layer does not fit in its pool");
    return int(std::min<size_t>(pool.size() / stride, INT32_MAX));
  };

  nb::class_<KvLayer>(module, "KvLayer")
      .def(
          "__init__",
          [](KvLayer* self, KvType type, int heads, int head_dim, int window, int latent_dim,
             std::optional<int> max_ahead) {
            require(heads > 0 && heads <= 1 << 12 && head_dim > 0 && head_dim <= kMaxHeadDim &&
                        window >= 0 && latent_dim >= 0 && latent_dim <= head_dim &&
                        max_ahead.value_or(0) >= 0,
                    "attention heads out of range");
            new (self) KvLayer{nullptr, 0, 0, type, heads, head_dim, 0, window, latent_dim};
            self->max_ahead = max_ahead.value_or(window ? window - 1 : INT32_MAX);
          },
          "type"_a, "heads"_a, "head_dim"_a, "window"_a = 0, "latent_dim"_a = 0,
          "max_ahead"_a = nb::none())
      .def_static("indexer",
                  [](int head_dim, int ratio) {
                    require(head_dim > 0 && head_dim <= kMaxHeadDim && ratio > 1 &&
                                kBlockTokens % ratio == 0,
                            "the indexer's shape is out of range");
                    KvLayer index{nullptr, 0, 0, KvType::f32, 1, head_dim};
                    index.compress_ratio = ratio;
                    return index;
                  })
      .def_prop_ro("nbytes", [](const KvLayer& self) { return self.heads * self.head_bytes(); })
      .def(
          "place",
          [](KvLayer& self, const Bytes& pool, size_t stride, size_t offset, uint16_t table) {
            self.blocks = count_units(pool, stride, offset, self.heads * self.head_bytes());
            self.data = pool.data() + offset;
            self.block_stride = stride;
            self.table = table;
          },
          "pool"_a.noconvert(), "stride"_a, "offset"_a, "table"_a = 0, nb::keep_alive<1, 2>());

  nb::class_<RecurrentHeads>(module, "RecurrentHeads")
      .def("__init__",
           [](RecurrentHeads* self, int key_heads, int key_dim, int value_heads, int value_dim,
              bool tiled) {
             const auto [smallest, largest] =
                 std::minmax({key_heads, key_dim, value_heads, value_dim});
             require(smallest > 0 && largest <= 1 << 12 && value_heads % key_heads == 0,
                     "recurrent heads out of range");
             new (self) RecurrentHeads{key_heads, key_dim, value_heads, value_dim, tiled};
           })
      .def_prop_ro("state_floats", &RecurrentHeads::state_floats);

  nb::class_<StateLayer>(module, "StateLayer")
      .def("__init__",
           [](StateLayer* self, size_t floats) {
             require(floats > 0 && floats <= size_t(1) << 40, "the state's size is out of range");
             new (self) StateLayer{nullptr, 0, 0, floats};
           })
      .def_prop_ro("nbytes", [](const StateLayer& self) { return self.floats * sizeof(float); })
      .def(
          "place",
          [](StateLayer& self, const Bytes& pool, size_t stride, size_t offset) {
            self.slots = count_units(pool, stride, offset, self.floats * sizeof(float));
            self.data = pool.data() + offset;
            self.slot_stride = stride;
          },
          "pool"_a.noconvert(), "stride"_a, "offset"_a, nb::keep_alive<1, 2>());
}

void bind_descriptions(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("silu", Function::silu)
      .value("gelu_tanh", Function::gelu_tanh)
      .value("gelu", Function::gelu)
      .value("relu", Function::relu)
      .value("relu2", Function::relu2)
      .value("signed_sqrt", Function::signed_sqrt)
      .value("sigmoid", Function::sigmoid)
      .value("clamped_silu", Function::clamped_silu)
      .value("soft_cap", Function::soft_cap)
      .value("clamp", Function::clamp)
      .value("scale", Function::scale);
  nb::enum_<Index>(module, "Index")
      .value("token", Index::token)
      .value("position", Index::position)
      .value("token_type", Index::token_type);
  nb::class_<Activation>(module, "Activation").def(nb::init<Function, float, float>());
  nb::class_<Weights>(module, "Weights")
      .def(nb::init<Matrix, Program::Floats>(), nb::keep_alive<1, 2>());
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, bool, int, int, int, Program::Floats, Program::Floats>());
}

void bind_program(nb::module_& module) {
  using Ids = std::vector<int>;
  using ImageFields = std::tuple<std::vector<std::pair<int, Floats>>, Ids>;
  using ChunkFields = std::tuple<Ids, int, int, std::vector<Ids>, std::vector<std::pair<int, int>>,
                                 const Adapter*, std::optional<ImageFields>, int, int, Ids>;

  nb::class_<Adapter>(module, "Adapter")
      .def(
          "__init__",
          [](Adapter* self, const Program& program,
             const std::vector<std::tuple<size_t, Matrix, Words, bool>>& updates) {
            Adapter adapter{&program, {}};
            for (const auto& [site, lora_a, words, is_narrow] : updates) {
              const int rank = program.site(site).is_embedding ? lora_a.inputs : lora_a.outputs;
              const LoraB lora_b{words.data(), rank, is_narrow};
              program.adapt(adapter, site, {lora_a, lora_b}, words.size());
            }
            new (self) Adapter(std::move(adapter));
          },
          "program"_a, "updates"_a.noconvert(), nb::keep_alive<1, 3>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, int>(), nb::keep_alive<1, 2>())
      .def("rescale",
           [](const Program& self, Adapter& adapter, size_t site, Floats gains, Floats shifts) {
             self.rescale(adapter, site, copy_of(gains), copy_of(shifts));
           })
      .def("tensor", &Program::tensor)
      .def("embed", &Program::embed, nb::keep_alive<1, 2>())
      .def("adapt_embedding", &Program::adapt_embedding)
      .def("embed_part", &Program::embed_part, nb::keep_alive<1, 2>())
      .def("receive", &Program::receive)
      .def("exchange",
           [](Program& self, TensorId x, nb::callable fill, TensorId out) {
             const auto call = [fill](Rows from, Rows to) {
               const nb::gil_scoped_acquire gil;
               fill(nb::cast(view_of(from), nb::rv_policy::reference),
                    nb::cast(view_of(to), nb::rv_policy::reference));
             };
             self.exchange(x, call, out);
           })
      .def("add_image_embeddings", &Program::add_image_embeddings)
      .def(
          "linear",
          [](Program& self, TensorId x,
             const std::vector<std::pair<Weights, TensorId>>& arguments) {
            std::vector<Program::LinearTarget> targets;
            for (const auto& [weights, out] : arguments) targets.push_back({weights, out});
            return self.linear(x, std::move(targets));
          },
          nb::keep_alive<1, 3>())
      .def("linear_by_head", &Program::linear_by_head, nb::keep_alive<1, 3>())
      .def(
          "experts",
          [](Program& self, TensorId x, TensorId scores,
             const std::vector<std::tuple<std::optional<Weights>, Weights, Weights>>& arguments,
             Routing routing, Activation activation, TensorId scratch, TensorId out) {
            std::vector<Expert> experts;
            for (const auto& [gate, up, down] : arguments) experts.push_back({gate, up, down});
            self.experts(x, scores, std::move(experts), std::move(routing), activation, scratch,
                         out);
          },
          "x"_a, "scores"_a, "experts"_a.none(), "routing"_a, "activation"_a, "scratch"_a, "out"_a,
          nb::keep_alive<1, 4>())
      .def("normalize", &Program::normalize)
      .def("add", &Program::add)
      .def("activate", &Program::activate, "x"_a, "activation"_a, "times"_a.none(), "out"_a)
      .def("columns", &Program::columns)
      .def("join_heads", &Program::join_heads)
      .def("rotary_angles", &Program::rotary_angles)
      .def("rotate", &Program::rotate)
      .def("store_kv", &Program::store_kv, nb::keep_alive<1, 4>())
      .def("attend", &Program::attend, nb::keep_alive<1, 3>())
      .def("attend_sparse", &Program::attend_sparse, nb::keep_alive<1, 3>(), nb::keep_alive<1, 6>())
      .def("convolve", &Program::convolve, nb::keep_alive<1, 3>())
      .def("recur", &Program::recur, "qkv"_a, "dt"_a, "beta"_a.none(), "state"_a, "heads"_a,
           "decay_rate"_a, "dt_bias"_a, "skip"_a, "dt_limit"_a, "out"_a, nb::keep_alive<1, 5>())
      .def("mix_streams", &Program::mix_streams)
      .def("add_to_streams", &Program::add_to_streams)
      .def("dot_by_head", &Program::dot_by_head)
      .def("select_outputs", &Program::select_outputs)
      .def("limit_columns", &Program::limit_columns)
      .def("begin_segment", &Program::begin_segment)
      .def(
          "run",
          [](Program& self, std::vector<ChunkFields>& arguments,
             const std::optional<Floats>& received, size_t segment) {
            std::vector<Chunk> chunks;
            for (auto& [tokens, first_position, outputs, tables, states, adapter, images,
                        visible_end, token_type, preceding] : arguments) {
              chunks.push_back({std::move(tokens),
                                first_position,
                                outputs,
                                std::move(tables),
                                {},
                                adapter,
                                {},
                                visible_end,
                                token_type});
              for (const auto& [position, slot] : states) {
                chunks.back().states.push_back({position, slot});
              }
              if (!images) continue;
              auto& [embeddings, coordinates] = *images;
              chunks.back().images = {{}, std::move(coordinates)};
              for (const auto& [row, features] : embeddings) {
                chunks.back().images.embeddings.push_back(
                    {row, {features.data(), features.size()}});
              }
            }
            self.run(
                chunks,
                received ? std::span(received->data(), received->size()) : std::span<const float>(),
                segment);
          },
          "chunks"_a.none(), "received"_a = nb::none(), "segment"_a = 0, ReleaseGil())
      .def("interrupt", &Program::interrupt)
      .def(
          "view", [](Program& self, TensorId id) { return view_of(self.rows(id)); },
          nb::rv_policy::reference_internal);
}

void bind_ngram_index(nb::module_& module) {
  using Ids = std::vector<int>;
  using Fields = std::tuple<int, int, int, int, float>;
  nb::class_<NgramIndex>(module, "NgramIndex")
      .def(nb::init<>())
      .def("__len__", &NgramIndex::size)
      .def("extend", [](NgramIndex& self, const Ids& tokens) { self.extend(tokens); })
      .def("drop_first", &NgramIndex::drop_first)
      .def("continuation",
           [](const NgramIndex& self, const Ids& draft,
              const NgramIndex& history) -> std::optional<Fields> {
             const auto found = self.continuation(draft, history);
             if (!found) return std::nullopt;
             const auto [token, length, position, count, share] = *found;
             return Fields{token, length, position, count, share};
           });
}

}  // namespace
}  // namespace tokenmill

NB_MODULE(_native, module) {
  using namespace tokenmill;
  nb::set_leak_warnings(false);  // an engine that is still open at exit is no leak
  module.def("exit_after_signal", &exit_after_signal);
  module.def("supported_tiers", &supported_tiers);
  nb::class_<Device>(module, "Device", nb::is_weak_referenceable())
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
  module.def(
      "read_scattered",
      [](const std::vector<nb::bytes>& names, const std::vector<FileIdentity>& identities,
         const Offsets& files, const Offsets& offsets, const Bytes& out) {
        std::vector<std::string> paths;
        for (const nb::bytes& name : names) paths.emplace_back(name.c_str());
        const nb::gil_scoped_release released;
        return read_scattered(paths, identities, {files.data(), files.size()},
                              {offsets.data(), offsets.size()}, {out.data(), out.size()});
      },
      "paths"_a, "identities"_a, "files"_a, "offsets"_a, "out"_a.noconvert());
  bind_weights(module);
  bind_caches(module);
  bind_descriptions(module);
  bind_program(module);
  bind_sampler(module);
  bind_ngram_index(module);
}
