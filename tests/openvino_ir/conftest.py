import pytest

from tests.support import checkpoints
from tokenmill import LLM

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
# Unrounded, so that OpenVINO's tokens can be compared with our own engine's.
EXACT = {"kv_cache_dtype": "f32", "plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}, "threads": 1}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The safetensors that `ir` is made from."""
    folder = tmp_path_factory.mktemp("source")
    return checkpoints.save_random_llama(folder, "float32", max_position_embeddings=8192, **SHAPE)


@pytest.fixture(scope="session")
def ir(source, tmp_path_factory):
    from tests.support.ir import save_ir

    return save_ir(source, tmp_path_factory.mktemp("ir"))


@pytest.fixture(scope="session")
def open_ir(ir):
    return lambda **options: LLM(ir, **EXACT | options)


@pytest.fixture(scope="module")
def ours(source):
    with LLM(source, kv_cache_dtype="f32", threads=1) as llm:
        yield llm


@pytest.fixture(scope="module", params=["LM", "LM_CB"])
def llm(request, open_ir):
    with open_ir(pipeline_type=request.param, max_num_seqs=4) as llm:
        yield llm
