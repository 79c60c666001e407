"""Runs the task that turns a whole input into an embedding or a score."""
