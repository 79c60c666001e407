"""Keeps the prefix cache on disk too, so that it outlasts evictions and restarts."""
