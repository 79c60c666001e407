#include "tiers.h"

#include <stdexcept>

#if defined(HAS_TIER_avx_vnni)
#include <cpuid.h>
#elif defined(HAS_TIER_neon_dotprod) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tokenmill {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx_vnni, kernels_avx512_vnni,
    kernels_neon_dotprod;

namespace {

struct Tier {
  const char* name;
  const Kernels* kernels;
};

std::vector<Tier> runnable_tiers() {
  std::vector<Tier> tiers;
#ifdef HAS_TIER_avx512_vnni
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    tiers.push_back({"avx512_vnni", &kernels_avx512_vnni});
  }
#endif
#ifdef HAS_TIER_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef HAS_TIER_avx_vnni
    unsigned eax = 0, unused;  // older Clang has no name for this feature
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    if (eax & bit_AVXVNNI) tiers.push_back({"avx_vnni", &kernels_avx_vnni});
#endif
    tiers.push_back({"avx2", &kernels_avx2});
  }
#endif
#ifdef HAS_TIER_neon_dotprod
#ifdef __linux__
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dot_product = true;  // every Mac with an Arm processor does
#endif
  if (has_dot_product) tiers.push_back({"neon_dotprod", &kernels_neon_dotprod});
#endif
#ifdef HAS_TIER_portable
  tiers.push_back({"portable", &kernels_portable});
#endif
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

}  // namespace tokenmill
