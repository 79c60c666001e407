"""Long texts are tokenized in pieces, which must change no id and bound the memory."""

import dataclasses
import random
import re

import pytest
import tokenizers

from tests.support.checkpoints import SMOL
from tests.support.llama_cpp import SOURCE, needs_llama_cpp
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.vocabulary import Vocabulary
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.tokenizer.settings import TokenizerSettings
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.text import control_tokens
from tokenmill.text import tokenizer as tokenizer_module
from tokenmill.text.control_tokens import Sanitizer, pattern_of
from tokenmill.text.tokenizer import Tokenizer

WORDS = ["the", "Hello", "it's", "we'LL", "camelCase", "1234567", "0", "a", "é", "e\u0301", "你好", "🦦", "\ud83e"]
WORDS += [" ", " ", " ", " ", "\n", "\r\n", "\t", ",", ".", "。", "'", "_", "=", "▁", "</", "://"]


def with_files(tokenizer_json, settings):
    files = {"tokenizer_json": tokenizer_json, "tokenizer_settings": settings}
    return Tokenizer(dataclasses.replace(open_checkpoint(SMOL), **files))


def assert_pieces_change_nothing(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_PIECE_LENGTH", 300)
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()][:4]
    for seed in range(20):
        rng = random.Random(seed)
        lengths = rng.choices([1, 2, 41, 301], [200, 20, 2, 1], k=1000)
        text = "".join(rng.choice(WORDS + added) * length for length in lengths)
        assert tokenizer._next_cut(text, 300) < len(text)
        assert tokenizer.encode_prompt("prompt", text, 10**6) == tokenizer.encode(text), seed


def test_pieces_change_no_id(tokenizer, monkeypatch):
    assert_pieces_change_nothing(tokenizer, monkeypatch)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "phi-3", "deepseek-coder"])
def test_pieces_change_no_id_of_a_published_vocabulary(name, monkeypatch):
    vocabulary = Vocabulary(Config(name, read_gguf(SOURCE / f"models/ggml-vocab-{name}.gguf").metadata))
    assert_pieces_change_nothing(with_files(vocabulary.tokenizer_json(), vocabulary.tokenizer_settings()), monkeypatch)


def test_pieces_change_no_id_of_a_unigram_model(monkeypatch):
    unigram = tokenizers.SentencePieceUnigramTokenizer()
    unigram.train_from_iterator(re.__doc__.splitlines(), 300, False, special_tokens=["<unk>"], unk_token="<unk>")
    assert_pieces_change_nothing(with_files(unigram.to_str(), TokenizerSettings()), monkeypatch)


@pytest.fixture
def lengths(tokenizer, monkeypatch):
    """Records the length of each text that reaches the library."""
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **flags: lengths.append(len(text)) or encode(text, **flags))
    return lengths


@pytest.mark.parametrize("unit", ["1234567890,", "1", "word "])
def test_a_text_far_over_the_limit_is_refused_from_its_start(tokenizer, lengths, unit):
    with pytest.raises(ContextLengthError, match="the limit is 20000"):
        tokenizer.encode_prompt("prompt", unit * 10**6, 20_000)
    assert max(lengths) < 70_000
    assert sum(lengths) < 250_000


def test_a_long_text_is_never_given_to_the_library_whole(tokenizer, lengths):
    assert len(tokenizer.encode_prompt("prompt", " word" * 100_000, 10**6)) == 100_000
    assert max(lengths) < 70_000


def test_a_giant_word_is_refused_before_it_takes_the_memory(tokenizer, lengths):
    with pytest.raises(InvalidInputError, match=r"prompt needs .* of memory"):
        tokenizer.encode_prompt("prompt", "a" * 1_500_000, 10**6)
    assert max(lengths) < 70_000


@pytest.mark.parametrize("search_length", [1, 2, 5])
def test_control_tokens_are_found_across_searches(monkeypatch, search_length):
    monkeypatch.setattr(control_tokens, "_SEARCH_LENGTH", search_length)
    tokens, text = pattern_of(["aba", "abab", "bb"]), "".join(random.Random(0).choices("abc", k=2000))
    assert [match.span() for match in control_tokens._matches(tokens, text)] == [
        match.span() for match in tokens.finditer(text)
    ]


def test_typed_control_tokens_have_a_limit():
    with pytest.raises(InvalidInputError, match="control tokens"):
        Sanitizer().hide("<s>" * (control_tokens.MAX_TYPED_TOKENS + 1), pattern_of(["<s>"]))
