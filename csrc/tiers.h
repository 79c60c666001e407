// Chooses among the instruction tiers at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tokenmill {

// Returns the tiers that this build has and this processor runs, fastest first.
std::vector<std::string> supported_tiers();
const Kernels& kernels_of(const std::string& tier);

}  // namespace tokenmill
