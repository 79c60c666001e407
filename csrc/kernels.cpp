#include "kernels.h"

#include <stdexcept>

namespace tokenmill {

extern const Kernels kernels_portable, kernels_avx2;

namespace {

struct Tier {
  const char* name;
  const Kernels* kernels;
};

std::vector<Tier> runnable_tiers() {
  std::vector<Tier> tiers;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    tiers.push_back({"avx2", &kernels_avx2});
  }
#endif
  tiers.push_back({"portable", &kernels_portable});
  return tiers;
}

}  // namespace

std::vector<std::string> supported_tiers() {
  std::vector<std::string> names;
  for (const Tier& tier : runnable_tiers()) names.push_back(tier.name);
  return names;
}

const Kernels& kernels_of(const std::string& name) {
  for (const Tier& tier : runnable_tiers()) {
    if (name == tier.name) return *tier.kernels;
  }
  throw std::invalid_argument("this processor cannot run the tier " + name);
}

void* Workspace::scratch(size_t bytes) {
  constexpr size_t kLine = 64;
  if (scratch_.size() < bytes + kLine) scratch_ = std::vector<uint8_t>(bytes + kLine);
  return scratch_.data() + (-reinterpret_cast<uintptr_t>(scratch_.data()) & (kLine - 1));
}

}  // namespace tokenmill
