"""Compiles grammars for one model's vocabulary, and caches the most recent."""

import copy
import threading
from functools import lru_cache
from itertools import takewhile

import llguidance

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled
from tokenmill.text.grammars.answers import CHOICE_FIELD
from tokenmill.text.grammars.checking import LARGE_GRAMMAR, run_compiler, step_limits
from tokenmill.text.grammars.digit_limit import DigitLimit
from tokenmill.text.grammars.guide import Grammar, matcher_error
from tokenmill.text.grammars.lark import Source
from tokenmill.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**22
_CACHED_GRAMMARS = 64
_MIN_SCHEMA_SIZE = 2**18
MAX_FORCED_BYTES = 2**14  # at the start of an answer, beyond the grammar's own length
# A few characters of regex can force a megabyte of text, at 400 bytes of memory each. A trial run finds that cheaply.
_TRIAL_LIMITS = llguidance.LLParserLimits(initial_lexer_fuel=3 * MAX_FORCED_BYTES, precompute_large_lexemes=False)


class GrammarCompiler:
    """Compiles grammars on the threads that prepare requests, so that the engine's thread never waits."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._lock = threading.Lock()
        self._vocabulary = lru_cache(maxsize=4)(lambda kept: _Vocabulary(tokenizer, vocab_size, eos_ids, kept))
        self._compiled = lru_cache(maxsize=_CACHED_GRAMMARS)(self._compile)

    def compile(self, field: str, source: Source, kept_tokens: frozenset[int]) -> Grammar:
        """Returns the compiled grammar. It matches the special tokens in `kept_tokens` by their text."""
        if len(source.lark) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidInputError(field, f"makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters", "shorten it")
        return self._compiled(field, source, kept_tokens)

    def _compile(self, field: str, source: Source, kept_tokens: frozenset[int]) -> Grammar:
        with self._lock:
            vocabulary = self._vocabulary(kept_tokens)
        for place, choice in enumerate(source.choices):
            vocabulary.check_spelling(f"{CHOICE_FIELD}[{place}]", choice)
        # A short schema can make a wide grammar, since unions multiply where they meet.
        size = max(len(source.lark), _MIN_SCHEMA_SIZE if source.limits_digits else 0)
        if len(source.lark) <= LARGE_GRAMMAR:
            vocabulary.start_matcher(field, source.lark, _TRIAL_LIMITS)
        matcher, mask = vocabulary.start_matcher(field, source.lark, step_limits(size))
        if matcher.is_error():
            raise InvalidInputError(field, f"cannot be enforced: {matcher_error(matcher)}")
        return Grammar(matcher, mask, vocabulary.digit_limit if source.limits_digits else None, source)


class _Vocabulary:
    """Presents a tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int], kept: frozenset[int]) -> None:
        if not eos_ids:
            raise InvalidInputError("structured_outputs", "needs a model with an end-of-sequence token")
        self._tokenizer = tokenizer
        self._hidden = (tokenizer.special_ids - kept) | eos_ids
        self.eos_token_id = min(eos_ids)
        self.special_token_ids = sorted(token for token in self._hidden if token < vocab_size)
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self._by_byte = {spelled[0]: token for token, spelled in enumerate(self.tokens) if len(spelled) == 1}
        self.digit_limit = DigitLimit(self.tokens)
        # llguidance keeps what it is given. It gets a copy, since Python cannot collect a cycle that runs through Rust.
        wrapped = llguidance.TokenizerWrapper(copy.copy(self))
        self.for_matchers = llguidance.LLTokenizer(wrapped, n_vocab=vocab_size, eos_token=sorted(eos_ids))

    def __call__(self, text: str) -> list[int]:
        """Encodes text from the middle of an output, where the tokenizer must add no space and no special token."""
        wanted = text.encode()
        for lead in ("", "\x02"):
            ids = self._tokenizer.encode(lead + text, add_special_tokens=False)
            for tail in (ids[skipped:] for skipped in range(3)):
                if self._hidden.isdisjoint(tail) and b"".join(self.tokens[token] for token in tail) == wanted:
                    return tail
        # The bytes are encoded as far as there are tokens. llguidance reports a dead end, but panics at an exception.
        return [self._by_byte[byte] for byte in takewhile(self._by_byte.__contains__, wanted)]

    def start_matcher(
        self, field: str, lark: str, limits: llguidance.LLParserLimits
    ) -> tuple[llguidance.LLMatcher, bytes]:
        """Returns a grammar's matcher and first mask, and checks the text that every answer must start with."""

        def start() -> tuple[llguidance.LLMatcher, bytes]:
            matcher = llguidance.LLMatcher(self.for_matchers, lark, log_level=0, limits=limits)
            return matcher, matcher.compute_bitmask()

        matcher, mask = run_compiler(lark, start)
        forced = matcher.compute_ff_bytes()  # it holds the GIL, but the mask has already done its work
        if len(forced) > MAX_FORCED_BYTES + len(lark):
            cause = f"starts every answer with over {MAX_FORCED_BYTES} bytes of repeated text"
            raise InvalidInputError(field, cause, "lower its repeat counts")
        self.check_spelling(field, forced.decode(errors="ignore"))
        return matcher, mask

    def check_spelling(self, field: str, text: str) -> None:
        """Raises if the text has a character that the model's tokens cannot spell."""
        for character in dict.fromkeys(text):
            check_cancelled()
            wanted = character.encode()
            if not self._by_byte.keys() >= set(wanted) and not any(wanted in spelled for spelled in self.tokens):
                cause = f"needs the character U+{ord(character):04X}, and the model has no token for it"
                raise InvalidInputError(field, cause, "leave that character out")
