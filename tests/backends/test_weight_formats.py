import pytest

from tokenmill.backends.ops import Linear
from tokenmill.backends.weight_formats import FormatPolicy
from tokenmill.checkpoint.tensors import StoredTensor

WITH_Q5_K = {"bf16": 16, "q8_0": 8, "q5_k": 5, "q4_k": 4, "q4_0": 4}
WITHOUT_Q5_K = {name: bits for name, bits in WITH_Q5_K.items() if name != "q5_k"}


def layer(dtype, precision="plain"):
    return Linear(StoredTensor("test", dtype, (16, 256), (), None), precision=precision)


@pytest.mark.parametrize(
    ("weight_format", "dtype", "precision", "with_q5_k", "without_q5_k"),
    [
        ("stored", "bf16", "plain", "bf16", "bf16"),
        ("int8", "bf16", "sensitive", "q8_0", "q8_0"),
        ("int4", "bf16", "plain", "q4_k", "q4_k"),
        ("int4", "bf16", "sensitive", "q5_k", "q8_0"),
        ("int4", "bf16", "exact", "bf16", "bf16"),
        ("int4", "q8_0", "plain", "q4_k", "q4_k"),
        ("int4", "q4_0", "plain", "q4_0", "q4_0"),
        ("int8", "q4_0", "plain", "q4_0", "q4_0"),
        ("int4", "q5_k", "plain", "q4_k", "q8_0"),
        ("stored", "tq2_0", "plain", "q8_0", "q8_0"),
    ],
)
def test_the_choice_of_a_format(weight_format, dtype, precision, with_q5_k, without_q5_k):
    assert FormatPolicy(weight_format, WITH_Q5_K).choose(layer(dtype, precision)) == with_q5_k
    assert FormatPolicy(weight_format, WITHOUT_Q5_K).choose(layer(dtype, precision)) == without_q5_k


def test_warnings_name_only_the_formats_that_did_not_get_what_was_asked(caplog):
    FormatPolicy("int4", WITHOUT_Q5_K).warn(map(layer, ["bf16", "q8_0", "q5_k", "q4_0"]))
    assert caplog.messages == [
        "no kernel reads Q5_K, so those tensors are widened to int8",
        "tensors in Q4_0 are already as narrow as int4, and stay as they are",
    ]
