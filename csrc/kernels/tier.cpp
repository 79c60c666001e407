// Compiled once for each tier, with that tier's flags and with TIER_HEADER naming its primitives.
// Everything in this folder has internal linkage, so one tier's code never stands in for another's.
#include "attention.h"
#include "bandwidth.h"
#include "kv_cache.h"
#include "matmul.h"
#include "pack.h"
#include "rowwise.h"

namespace tokenmill {

extern const Kernels TIER_KERNELS = {
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .rms_norm = rms_norm,
    .add = add,
    .silu_gate = silu_gate,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .read_memory = read_memory,
};

}  // namespace tokenmill
