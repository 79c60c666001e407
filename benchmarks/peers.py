"""Where setup.sh leaves the peers and their models."""

import os
from pathlib import Path

PEERS = Path(os.environ.get("TOKENMILL_PEERS", Path.home() / ".cache/tokenmill-peers"))
THREADS = len(os.sched_getaffinity(0))
SIZES = ("135M", "360M", "1.7B")
GGUF_FILES = {"Q8_0": "int8.gguf", "Q4_0": "int4.gguf", "Q4_K_M": "q4_k_m.gguf"}


def source_of(weights: str) -> tuple[str, str]:
    """The file or folder that tokenmill opens for a GGUF type or one of its own formats, and its weight_format."""
    return (GGUF_FILES[weights], "stored") if weights in GGUF_FILES else ("hf", weights)
