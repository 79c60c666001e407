"""Lower layers name options by their keywords, and each front end spells them in its own way."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import tokenmill
from tokenmill import ContextLengthError, InvalidInputError, ModelLoadError
from tokenmill.errors import renaming
from tokenmill.spelling import FLAGS, Spelling

FRONT_ENDS = ("cli", "compat", "cluster", "server", "spelling.py")


def test_no_lower_layer_names_a_flag():
    package = Path(tokenmill.__file__).parent
    paths = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in FRONT_ENDS]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    flags = {flag for text in texts for flag in re.findall(r"(?<![\w-])--[a-z][\w-]+", text)}
    assert flags <= {"--model", "--task"}  # of optimum-cli


def test_a_front_end_spells_the_field_and_the_options_that_a_message_names():
    error = InvalidInputError("lora_modules['my_one']", "is `too_large`", "raise `kv_cache_memory_bytes` or `threads`")
    assert FLAGS.explain(error) == "--lora-modules['my_one'] is `too_large`; raise --kv-cache-memory or --threads"
    graph = Spelling({"kv_cache_memory_bytes": "cache_size"})
    assert graph.explain(error) == "lora_modules['my_one'] is `too_large`; raise cache_size or `threads`"
    assert FLAGS.explain(ModelLoadError("lower `max_model_len`")) == "lower --max-model-len"


def test_an_error_keeps_its_parts_when_renamed_or_sent_to_another_process():
    with pytest.raises(ContextLengthError) as caught, renaming({"messages": "input"}):
        raise ContextLengthError("messages[1]", "is long", "shorten it", num_tokens=9, limit=8)
    error = pickle.loads(pickle.dumps(caught.value))
    assert vars(error) == {
        "index": None,
        "field": "input[1]",
        "cause": "is long",
        "fix": "shorten it",
        "num_tokens": 9,
        "limit": 8,
    }
