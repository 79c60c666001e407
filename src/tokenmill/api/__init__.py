"""The Python API: prompts and messages in, results and deltas out."""
