"""Reads a model's files as a typed config and named, memory-mapped tensors."""
