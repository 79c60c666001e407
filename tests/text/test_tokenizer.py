import dataclasses

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from tests.support.checkpoints import SMOL, VOCAB_SIZE
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.tokenizer.settings import TokenizerSettings
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.infill import infill_ending_ids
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
    built.add_tokens(["▁▁"])  # as Gemma has its runs of spaces
    files = {"tokenizer_json": built.to_str(), "tokenizer_settings": TokenizerSettings()}
    tokenizer = Tokenizer(dataclasses.replace(open_checkpoint(SMOL), **files))
    assert tokenizer.token_bytes(5) == b"  "
    assert decode(tokenizer, range(7)) == " Hello café   x"


def test_padding_and_the_next_file_end_an_infill_answer():
    pieces = ["<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "x"]
    built = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    files = {"tokenizer_json": built.to_str(), "tokenizer_settings": TokenizerSettings()}
    assert infill_ending_ids(Tokenizer(dataclasses.replace(open_checkpoint(SMOL), **files))) == [1, 2, 3]
