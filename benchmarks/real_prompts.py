"""Twelve requests of each of four kinds. The functions and the passages are from Python's own library."""

import importlib
import inspect
import textwrap
from pydoc_data.topics import topics

_PASSAGE_CHARACTERS = 1100
_EDITS = {
    "wsgiref.util.request_uri": "Add type hints to this function.",
    "webbrowser.open": "Rename `url` to `address` in this function.",
    "string.capwords": "Make this function raise a TypeError if `s` is not a string.",
    "statistics.median": "Make this function return None for empty data instead of raising.",
    "base64.b16decode": "Remove the docstring from this function.",
    "shutil.copyfileobj": "Make this function return the number of bytes that it copied.",
    "mimetypes.read_mime_types": "Add a docstring to this function.",
    "urllib.parse.urldefrag": "Give this function's variables longer names.",
    "secrets.token_bytes": "Make this function raise a ValueError for a negative size.",
    "html.escape": "Make this function escape backticks too.",
    "linecache.getlines": "Make this function log a warning when memory runs out.",
    "email.utils.unquote": "Make this function also remove square brackets.",
}
_QUESTIONS = {
    "truth": "Which objects are considered false?",
    "continue": "Where may continue occur, and what does it do?",
    "nonlocal": "What does the nonlocal statement do?",
    "shifting": "How are left and right shifts defined?",
    "booleans": "What does the expression x and y evaluate to?",
    "atom-identifiers": "What happens when a name is not bound?",
    "objects": "What is an object's identity, and can it change?",
    "debugger": "What does the debugger support?",
    "power": "How tightly does the power operator bind?",
    "context-managers": "What is a context manager, and what is it typically used for?",
    "for": "Summarize how the for statement runs.",
    "bltin-null-object": "When is this object returned, and what can be done with it?",
}
_PROGRAMS = (
    "a Python function that checks whether a string is a palindrome",
    "a Python function that merges two sorted lists",
    "a JavaScript function that groups an array of objects by a key",
    "a Python class for a least-recently-used cache",
    "a Go function that counts the words in a file",
    "a Python function that parses a duration such as 1h30m into seconds",
    "a C++ function that finds an item in a sorted vector by binary search",
    "a Python script that sums one column of a CSV file",
    "a Rust function that returns the primes below n",
    "a Python function that transposes a matrix, with unit tests",
    "a TypeScript function that retries a promise with a growing delay",
    "a Python function that finds the longest common prefix of some strings",
)
_CHAT = (
    "Write a story about a clockmaker and a night train.",
    "How do I keep a basil plant alive indoors?",
    "Why do we have leap years?",
    "I feel nervous about moving to a new city. Any thoughts?",
    "Plan a weekend in Kyoto for me.",
    "What is the difference between a virus and a bacterium?",
    "Write a toast for my sister's wedding.",
    "Should schools teach cooking? Argue both sides.",
    "How does a bicycle stay upright?",
    "Recommend three novels, and say why.",
    "What was daily life like in ancient Rome?",
    "Help me write a polite note to a noisy neighbour.",
)


def _source_of(name: str) -> str:
    module, _, function = name.rpartition(".")
    return textwrap.dedent(inspect.getsource(getattr(importlib.import_module(module), function)))


PROMPTS = {
    "editing": [f"{edit} Show all of it.\n\n```python\n{_source_of(name)}```" for name, edit in _EDITS.items()],
    "passage": [
        f"{topics[topic][:_PASSAGE_CHARACTERS]}\n\nAnswer from the passage above. {question}"
        for topic, question in _QUESTIONS.items()
    ],
    "code": [f"Write {program}." for program in _PROGRAMS],
    "chat": list(_CHAT),
}
