import dataclasses

import pytest

from tests.support.checkpoints import SMOL
from tokenmill.api.defaults import eos_token_ids, sampling_defaults
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.opening import open_checkpoint

ORDINARY, SPECIAL, TOKENIZER_EOS = 300, 9, 2


@pytest.mark.parametrize(
    ("in_generation_config", "in_config", "expected"),
    [
        (0, ORDINARY, {0}),
        (None, ORDINARY, set()),
        (ORDINARY, SPECIAL, {ORDINARY, SPECIAL}),
        ("</s>", [SPECIAL, ORDINARY], {SPECIAL}),
    ],
)
def test_a_stale_end_of_sequence_is_dropped(tokenizer, in_generation_config, in_config, expected):
    checkpoint = dataclasses.replace(
        open_checkpoint(SMOL),
        config=Config("config.json", {"eos_token_id": in_config}),
        generation_config=Config("generation_config.json", {"eos_token_id": in_generation_config}),
    )
    assert eos_token_ids(checkpoint, tokenizer) == expected | {TOKENIZER_EOS}


@pytest.mark.parametrize(
    ("values", "expected", "named"),
    [
        ({"do_sample": False, "top_p": -1, "temperature": "none"}, {"temperature": 0}, None),
        ({"do_sample": 0, "temperature": 0.6, "top_k": 5}, {"temperature": 0, "top_k": 5}, None),
        ({"do_sample": "yes", "top_p": 7, "min_p": 0.1}, {"min_p": 0.1}, "top_p"),
        ({"repetition_penalty": 0, "max_new_tokens": 0}, {}, "max_new_tokens, repetition_penalty"),
    ],
)
def test_an_odd_sampling_value_is_left_out(caplog, values, expected, named):
    assert sampling_defaults(Config("generation_config.json", values)) == expected
    assert caplog.messages == ([f"generation_config.json: these settings are not applied: {named}"] if named else [])
