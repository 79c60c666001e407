"""The server joins a choice's deltas through this name."""

from tokenmill.engine.outputs import join

__all__ = ["join"]
