"""Keeps track of the KV cache's blocks and the recurrent states' slots."""
