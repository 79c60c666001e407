"""Holds the model families. Each says only how it differs from the one that it extends."""
