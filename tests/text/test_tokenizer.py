import dataclasses

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from tests.support.checkpoints import SMOL, VOCAB_SIZE
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def library():
    return tokenizers.Tokenizer.from_str(open_checkpoint(SMOL).tokenizer_json)


def decode(tokenizer, ids, skip_special_tokens=False):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


@given(ids=st.lists(st.integers(0, 260) | st.integers(0, VOCAB_SIZE + 5), max_size=30), skip=st.booleans())
def test_any_ids_decode_as_the_library_decodes_them(tokenizer, library, ids, skip):
    assert decode(tokenizer, ids, skip) == library.decode(ids, skip_special_tokens=skip)


def test_half_a_surrogate_pair_is_replaced(tokenizer):
    assert decode(tokenizer, tokenizer.encode("cut \ud83e here \ud83e\udda6")) == "cut \ufffd here 🦦"


def test_a_prompt_may_repeat_a_special_token(tokenizer):
    assert tokenizer.encode("<|im_start|><|im_start|>") == [1, 1]


@pytest.mark.parametrize(
    "decoder",
    [
        decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        ),
        decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
    ],
)
def test_sentencepiece_vocabularies_keep_their_spaces(decoder):
    pieces = ["▁Hello", "▁caf", "<0xC3>", "<0xA9>", "▁", "▁▁", "x"]
    built = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    built.decoder = decoder
    tokenizer = Tokenizer(dataclasses.replace(open_checkpoint(SMOL), tokenizer_json=built.to_str()))
    assert decode(tokenizer, range(7)) == " Hello café   x"
