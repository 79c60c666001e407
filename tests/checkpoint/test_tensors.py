import gguf
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.checkpoint.tensors import StoredTensor


@given(
    st.sampled_from(["f16", "q8_0", "q4_1", "mxfp4"]), st.sampled_from([8, 32]), st.sets(st.integers(0, 3), min_size=1)
)
def test_chosen_columns_keep_their_values_and_whole_blocks_their_format(dtype, run, runs):
    values = np.random.default_rng(0).standard_normal((5, 128), np.float32)
    data = gguf.quantize(values, gguf.GGMLQuantizationType[dtype.upper()]).view(np.uint8)
    tensor = StoredTensor("weight", dtype, values.shape, (), data.__getitem__)
    columns = np.concatenate([np.arange(run * index, run * (index + 1)) for index in sorted(runs)])
    chosen = tensor.select_columns(columns)
    assert np.array_equal(chosen.to_float32(), tensor.to_float32()[:, columns])
    is_whole = dtype == "f16" or run == 32 or len(runs) == 4
    assert (chosen.dtype, chosen.was_quantized) == ((dtype, False) if is_whole else ("f32", True))
