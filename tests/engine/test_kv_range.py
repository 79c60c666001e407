"""A key or value that the KV cache's type cannot hold fails its request, and gives no wrong answer."""

import pytest
from safetensors.torch import load_file, save_file

from tokenmill import LLM, GenerationError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.mark.parametrize("weight_format", ["stored", "int8"])
@pytest.mark.parametrize(("larger", "smaller"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_what_f16_cannot_hold_is_an_error(folder, tiny, larger, smaller, weight_format):
    tensors = load_file(folder / "model.safetensors")
    factors = {larger: 2.0**17, smaller: 2.0**-17}  # which leave the model's function as it was
    save_file(
        {name: t * factors.get(name.split(".")[-2], 1) for name, t in tensors.items()}, folder / "model.safetensors"
    )
    with (
        LLM(folder, weight_format=weight_format, kv_cache_dtype="f16") as llm,
        pytest.raises(GenerationError, match="`kv_cache_dtype` f32"),
    ):
        llm.generate("Hello there", GREEDY)
    for dtype in ("f32", "i16") if weight_format == "stored" else ():
        with LLM(folder, kv_cache_dtype=dtype) as scaled, LLM(tiny, kv_cache_dtype=dtype) as plain:
            assert scaled.generate("Hello there", GREEDY)[0].outputs == plain.generate("Hello there", GREEDY)[0].outputs
