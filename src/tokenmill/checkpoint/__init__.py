"""Reads a model's files as a typed config and named tensors, which are read lazily."""
