"""Counts what an answer makes the server hold, against the requests' memory."""

from collections.abc import Sequence

from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.request import Request
from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.resources import format_bytes
from tokenmill.server.service import Call

# The sizes of Python's objects, rounded up.
UPDATE_BYTES = 512
_SEQUENCE_BYTES = 4096
_REFERENCE_BYTES = 8
_TOKEN_BYTES = 64
_ROW_BYTES, _LOGPROB_BYTES = 256, 200
_MIN_JSON_BYTES = 24  # a token with its logprob takes at least this


class AnswerMemory:
    """Follows an answer's size as it grows and is written, and holds the most that it has come to."""

    def __init__(self, call: Call, requests: Sequence[Request]) -> None:
        """Holds what the sequences and the prompts' logprobs will need, or raises before any work is done."""
        self._call = call
        self._requests = requests
        self._params = params = requests[0].params
        self._token_bytes = _TOKEN_BYTES + _row_bytes(params.logprobs)
        self._size = self._held_bytes = 0
        self._num_prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        copies = len(requests) * _SEQUENCE_BYTES + self._num_prompt_tokens * _REFERENCE_BYTES
        scores = self._num_prompt_tokens * _row_bytes(params.prompt_logprobs)
        self.add(max(params.n, params.best_of) * copies + scores, "prompt")

    def expect_whole_answer(self, max_model_len: int, *, echoes: bool) -> None:
        """Holds the least that the whole answer will need. Only min_tokens and ignore_eos make any length certain."""
        params, lengths = self._params, [_min_length(request, max_model_len) for request in self._requests]
        num_tokens = sum(lengths) + (self._num_prompt_tokens if echoes else 0)
        encoded = 0 if params.logprobs is None else num_tokens * (1 + params.logprobs) * _MIN_JSON_BYTES
        # A choice is encoded when it ends, so only those that run together are held as objects.
        self._hold(self._size + params.n * max(encoded, max(lengths) * self._token_bytes), "max_tokens")

    def size_of_tokens(self, update: ChoiceUpdate) -> int:
        return len(update.token_ids) * self._token_bytes

    def add(self, num_bytes: int, field: str = "max_tokens") -> None:
        self._size += num_bytes
        self._hold(self._size, field)

    def remove(self, num_bytes: int) -> None:
        self._size -= num_bytes

    def _hold(self, total: int, field: str) -> None:
        if total <= self._held_bytes:
            return
        try:
            self._call.hold_bytes(total - self._held_bytes)
        except InvalidInputError:
            limit = format_bytes(REQUEST_MEMORY.max_bytes)
            cause = f"makes an answer that needs more than the {limit} of memory that one request may have"
            fix = "lower n or logprobs, split the request, or raise --max-request-memory"
            raise InvalidInputError(field, cause, fix) from None
        self._held_bytes = total


def _row_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else _ROW_BYTES + (1 + alternatives) * _LOGPROB_BYTES


def _min_length(request: Request, max_model_len: int) -> int:
    longest = request.max_new_tokens(max_model_len)
    can_stop = request.ending_token_ids or request.params.stop or request.grammar
    return min(request.params.min_tokens, longest) if can_stop else longest
