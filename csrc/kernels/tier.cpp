// This is compiled once for each tier, with its flags and with TIER_HEADER naming its primitives.
// Everything in this folder has internal linkage, so one tier's code never stands in for another's.
#include "attention.h"
#include "bandwidth.h"
#include "delta_rule.h"
#include "kv_cache.h"
#include "low_rank.h"
#include "matmul.h"
#include "pack.h"
#include "rowwise.h"

namespace tokenmill {

extern const Kernels TIER_KERNELS = {
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .expand = expand,
    .normalize = normalize,
    .add = add,
    .activate = activate,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .delta_rule = delta_rule,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .read_memory = read_memory,
};

}  // namespace tokenmill
