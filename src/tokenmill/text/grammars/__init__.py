"""Grammars that hold a model to a schema or to a tool call, through llguidance."""
