// Adds the sampler to the Python module.
#pragma once

#include <nanobind/nanobind.h>

namespace tokenmill {

void bind_sampler(nanobind::module_& module);

}  // namespace tokenmill
