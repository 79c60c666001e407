"""Implements the `tokenmill` command, with one module for each subcommand."""
