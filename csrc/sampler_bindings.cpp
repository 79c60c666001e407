#include "sampler_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dry.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

using Ids = std::vector<int>;
using Scores = std::vector<std::pair<int, float>>;
using Mask = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void bind_dry(nb::module_& module) {
  nb::class_<SequenceBreakers>(module, "SequenceBreakers")
      .def(nb::init<>())
      .def(
          "add",
          [](SequenceBreakers& self, const Ids& tail, const Ids& heads) { self.add(tail, heads); },
          "tail"_a, "heads"_a);

  module.def(
      "dry_penalties",
      [](const Ids& window, const SequenceBreakers& breakers, float multiplier, float base,
         int allowed_length) {
        require(allowed_length >= 0, "allowed_length must not be negative");
        return dry_penalties(window, breakers, {multiplier, base, allowed_length});
      },
      "window"_a, "breakers"_a, "multiplier"_a, "base"_a, "allowed_length"_a);
}

}  // namespace

void bind_sampler(nb::module_& module) {
  using RequestFields =
      std::tuple<int, const Sampling*, int, int, int, Ids, Ids, int, std::optional<Mask>, Scores>;

  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<float, float, float, int, float, float, float, float, float, float, float,
                    Scores, uint64_t, int>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "typical_p"_a, "top_n_sigma"_a,
           "xtc_probability"_a, "xtc_threshold"_a, "repetition_penalty"_a, "presence_penalty"_a,
           "frequency_penalty"_a, "logit_bias"_a, "seed"_a, "choice"_a);

  module.def(
      "sample",
      [](Program& program, Program::TensorId logits, std::vector<RequestFields>& arguments) {
        std::vector<SampleRequest> requests;
        for (auto& [row, sampling, token, position, top, banned, history, prompt, mask, penalties] :
             arguments) {
          requests.push_back({row,
                              sampling,
                              token,
                              position,
                              top,
                              std::move(banned),
                              std::move(history),
                              prompt,
                              {},
                              std::move(penalties)});
          if (mask) requests.back().allowed.assign(mask->data(), mask->data() + mask->size());
        }
        std::vector<std::tuple<int, float, int, Scores>> results;
        for (SampleResult& result : sample(program.device(), program.rows(logits), requests)) {
          results.emplace_back(result.token, result.logprob, result.rank, std::move(result.top));
        }
        return results;
      },
      "program"_a, "logits"_a, "requests"_a.none(), ReleaseGil());

  bind_dry(module);
}

}  // namespace tokenmill
