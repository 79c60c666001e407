// This is compiled once for each tier, with its flags and with TIER_HEADER naming its primitives.
// Everything in this folder has internal linkage, so one tier's code never stands in for another's.
#include "attention.h"
#include "bandwidth.h"
#include "convolution.h"
#include "indexer.h"
#include "kv_cache.h"
#include "low_rank.h"
#include "matmul.h"
#include "pack.h"
#include "recurrence.h"
#include "rowwise.h"
#include "streams.h"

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
    .select_groups = select_groups,
    .store_index = store_index,
    .convolve = convolve,
    .recur = recur,
    .mix_streams = mix_streams,
    .add_to_streams = add_to_streams,
    .dot_by_head = dot_by_head,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .read_memory = read_memory,
};

}  // namespace tokenmill
