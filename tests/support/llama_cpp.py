"""Where scripts/get-llama-cpp puts llama.cpp, and the mark for the tests that need it."""

import os
from pathlib import Path

import pytest

_FOLDER = Path.home() / ".cache/tokenmill-llama.cpp"
SOURCE = _FOLDER / "source"
QUANTIZER = _FOLDER / "bin/llama-quantize"
LIBRARY = _FOLDER / "lib/libllama.so"

_MISSING = f"llama.cpp is not in {_FOLDER}; run scripts/get-llama-cpp"
_IS_READY = (_FOLDER / "ready").exists()
if os.environ.get("TOKENMILL_TEST_LLAMA_CPP") and not _IS_READY:
    raise FileNotFoundError(_MISSING)

needs_llama_cpp = pytest.mark.skipif(not _IS_READY, reason=_MISSING)
