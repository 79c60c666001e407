"""Reads JSON schemas, for the grammars and for the parsers of tool calls."""
