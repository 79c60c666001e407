// Defines the compiler's vector types, TIER_LANES wide. Their operators serve every tier.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINED __attribute__((always_inline))  // for a lambda
#define INLINE inline INLINED
#define NO_UNROLL _Pragma("GCC unroll 1")
#define UNROLL _Pragma("GCC unroll 32")

namespace tokenmill {
namespace {

constexpr int kLanes = TIER_LANES;
using F32 = float __attribute__((vector_size(kLanes * 4)));
using I32 = int32_t __attribute__((vector_size(kLanes * 4)));
using U32 = uint32_t __attribute__((vector_size(kLanes * 4)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace
}  // namespace tokenmill
