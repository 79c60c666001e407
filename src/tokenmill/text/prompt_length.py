"""Refuses a prompt that is far too long from its start alone, since tokenizing all of it takes gigabytes."""

from tokenmill.errors import ContextLengthError
from tokenmill.text.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 6  # more than ordinary text has, so that a prompt which fits is tokenized once
_TOKENS_AT_A_CUT = 1024  # far more than cutting a word in two can add


def check_prompt_length(field: str, text: str, tokenizer: Tokenizer, limit: int) -> None:
    length = max(limit * _CHARACTERS_PER_TOKEN, 2**16)
    while length < len(text):
        if (count := len(tokenizer.encode(text[:length]))) > limit + _TOKENS_AT_A_CUT:
            cause = f"came to over {count} tokens, and the limit is {limit}"
            raise ContextLengthError(field, cause, "shorten it", num_tokens=count, limit=limit)
        length *= 2
