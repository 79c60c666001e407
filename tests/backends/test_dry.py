"""DRY's penalties, against a plain search and against llama.cpp."""

import dataclasses
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import llama_samplers
from tests.support.checkpoints import SMOL
from tests.support.llama_cpp import SOURCE, needs_llama_cpp
from tokenmill import SamplingParams
from tokenmill.backends.cpu._native import SequenceBreakers, dry_penalties
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.vocabulary import Vocabulary
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.text.sequence_breakers import find_breakers
from tokenmill.text.tokenizer import Tokenizer


def plain_penalties(window, breakers, multiplier, base, allowed_length):
    found = [(i, i + len(b)) for b in breakers for i in range(len(window)) if window[i : i + len(b)] == b]
    unbroken = len(window) - max(found, default=(0, 0))[1]
    penalties = {}
    for place, token in enumerate(window):
        for length in range(allowed_length, min(place, unbroken) + 1):
            if place and [token] not in breakers and window[place - length : place] == window[len(window) - length :]:
                penalties[token] = max(penalties.get(token, 0), multiplier * base ** (length - allowed_length))
    return penalties


@settings(max_examples=400)
@given(
    pieces=st.lists(st.sampled_from([[0], [1], [2], [3], [0, 1, 0, 1], [1, 1, 1], [0, 1, 2, 0]]), max_size=20),
    sequences=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), max_size=3),
    base=st.sampled_from([1, 1.75]),
    allowed_length=st.integers(0, 4),
)
def test_penalties_are_those_of_a_plain_search(pieces, sequences, base, allowed_length):
    window, breakers = [token for piece in pieces for token in piece], SequenceBreakers()
    for head, *tail in sequences:
        breakers.add(tail, [head])
    expected = plain_penalties(window, sequences, 0.8, base, allowed_length)
    assert dict(dry_penalties(window, breakers, 0.8, base, allowed_length)) == pytest.approx(expected)


@pytest.mark.parametrize("multiplier", [1e-60, 100])
def test_an_endless_repeat_takes_linear_time_and_has_a_finite_penalty(multiplier):
    start = time.thread_time()
    [(token, penalty)] = dry_penalties([7] * 10**6, SequenceBreakers(), multiplier, 100, 2)
    assert time.thread_time() - start < 5  # a quadratic search would take minutes
    assert (token, np.isfinite(penalty)) == (7, True)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("texts", "allowed_length"), [(SamplingParams().dry_sequence_breakers, 2), (["sat on", "User:", "é!"], 1), ([], 0)]
)
def test_penalties_are_those_of_llama_cpp(texts, allowed_length):
    path, rng = SOURCE / "models/ggml-vocab-gpt-2.gguf", random.Random(0)
    vocab = Vocabulary(Config("gpt-2", read_gguf(path).metadata))
    parts = {name: getattr(vocab, name)() for name in ("tokenizer_json", "tokenizer_config", "tokenizer_settings")}
    tokenizer = Tokenizer(dataclasses.replace(open_checkpoint(SMOL), **parts))
    logits = np.zeros(tokenizer.backend.get_vocab_size(), np.float32)
    breakers, num_penalized = find_breakers(tokenizer, len(logits), texts), 0
    phrases = [" the cat sat", " on the mat", " and the cat", ".\n", ' said:"', " **", " User: the cat", " café!"]
    with (
        llama_samplers.vocabulary(path) as theirs,
        llama_samplers.dry_sampler(theirs, 0.8, 1.75, allowed_length, 64, texts) as apply,
    ):
        for _ in range(150):
            history = tokenizer.encode("".join(rng.choices(phrases, [4, 4, 4, 1, 1, 1, 1, 1], k=30)))[
                : rng.randrange(99)
            ]
            changed = apply(logits, history)
            expected = {token: -changed[token] for token in np.flatnonzero(changed)}
            assert dict(dry_penalties(history[-64:], breakers, 0.8, 1.75, allowed_length)) == pytest.approx(expected)
            num_penalized += bool(expected)
    assert num_penalized > 50
