"""Asks llguidance whether a grammar compiles, which needs no vocabulary. Its messages are only shown, never tested."""

import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import llguidance

from tokenmill import workers
from tokenmill.request_memory import REQUEST_MEMORY, check_cancelled

T = TypeVar("T")

LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_WORK_PER_CHARACTER = 8
_MIN_BYTES = 2**22
_BYTES_PER_CHARACTER = 300
LARGE_GRAMMAR = 2**15  # characters
# A large grammar can take minutes to compile, and more of them at once would keep all the memory that is lent.
_LARGE_COMPILES = threading.Semaphore(2)


def run_compiler(lark: str, compile_grammar: Callable[[], T]) -> T:
    """Makes a call that compiles a grammar, whose cost cannot be told from its size, without holding up other work."""
    with ExitStack() as stack:
        if len(lark) > LARGE_GRAMMAR:
            workers.step_aside()
            while not _LARGE_COMPILES.acquire(timeout=1):
                check_cancelled()
                workers.step_aside()
            stack.callback(_LARGE_COMPILES.release)
        num_bytes = min(_MIN_BYTES + _BYTES_PER_CHARACTER * len(lark), REQUEST_MEMORY.max_bytes // 4)
        with REQUEST_MEMORY.borrow("structured_outputs", num_bytes):
            return workers.call_native(compile_grammar)


def step_limits(size: int) -> llguidance.LLParserLimits:
    """Returns the limits on the work for one token, which grow with a grammar's size in characters.

    With llguidance's fixed ones, a grammar that is merely wide would compile, and then fail in the middle of an answer.
    """
    work = _WORK_PER_CHARACTER * size
    return llguidance.LLParserLimits(
        max_items_in_row=LIMITS.max_items_in_row + size,
        step_max_items=LIMITS.step_max_items + work,
        step_lexer_fuel=LIMITS.step_lexer_fuel + work,
        verbose_errors=False,
    )


def grammar_error(lark: str) -> str | None:
    """Returns llguidance's error in one line, or None if the grammar compiles."""
    # Without a rule in front, text that starts with a brace would be read as llguidance's own JSON.
    if lark.lstrip().startswith("{"):
        return "at 1(1): expected a rule"
    validate = partial(llguidance.LLMatcher.validate_grammar_with_warnings, lark, limits=LIMITS)
    is_error, messages = run_compiler(lark, validate)
    if not is_error:
        return None
    first, *rest = messages[0].splitlines() or [""]
    reasons = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]  # for a regex
    return (reasons[0] if reasons else first)[:300]


def expression_error(expression: str) -> str | None:
    """Returns the error in an expression, or None. Its position is left out, as it is not in the user's text."""
    problem = grammar_error(f"start: {expression}\n")
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem) if problem else None
