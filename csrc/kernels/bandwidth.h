// Measures memory bandwidth, which bounds the speed of decoding.
#pragma once

#include "simd.h"

namespace tokenmill {
namespace {

uint32_t read_memory(Workspace& workspace, const uint8_t* data, size_t bytes) {
  constexpr size_t kStreams = 4, kBurst = 512;
  const int tasks = 8 * workspace.pool.size();
  const size_t stream_bytes = bytes / tasks / kStreams / kBurst * kBurst;
  std::atomic<uint32_t> total{0};
  workspace.pool.run(tasks, [&](int task) {
    U32 sums{};
    for (size_t offset = 0; offset < stream_bytes; offset += kBurst) {
      for (size_t stream = 0; stream < kStreams; ++stream) {
        const uint8_t* burst = data + (task * kStreams + stream) * stream_bytes + offset;
        UNROLL for (size_t i = 0; i < kBurst; i += sizeof sums) {
          if (i % kCacheLine == 0) prefetch_stream(burst + 6 * kBurst + i);
          sums += load<U32>(burst + i);
        }
      }
    }
    total += fold(sums, [](U32 a, U32 b) { return a + b; })[0];
  });
  return total;
}

}  // namespace
}  // namespace tokenmill
