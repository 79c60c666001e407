"""Where setup.sh leaves the peers and their models."""

import os
from pathlib import Path

PEERS = Path(os.environ.get("TOKENMILL_PEERS", Path.home() / ".cache/tokenmill-peers"))
IK_LLAMA_CPP = Path(folder) if (folder := os.environ.get("IK_LLAMA_CPP")) else None  # its build folder
THREADS = len(os.sched_getaffinity(0))
SIZES = ("135M", "360M", "1.7B")


def gguf_of(weights: str) -> str | None:
    """The file for a GGUF type, within a model's folder, or the full path of a GGUF file. Our own formats have none."""
    if weights in ("stored", "int8", "int4"):
        return None
    if weights.lower().endswith(".gguf"):
        return str(Path(weights).resolve())
    return {"Q8_0": "int8.gguf", "Q4_0": "int4.gguf"}.get(weights, f"{weights.lower()}.gguf")


def source_of(weights: str) -> tuple[str, str]:
    """The file or folder that tokenmill opens for a GGUF type or one of its own formats, and its weight_format."""
    return (file, "stored") if (file := gguf_of(weights)) else ("hf", weights)
