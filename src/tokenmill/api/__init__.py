"""Provides the Python API, which takes prompts and messages, and returns results and deltas."""
