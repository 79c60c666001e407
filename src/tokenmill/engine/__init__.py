"""Requests, scheduling, the block pool and the engine thread."""
