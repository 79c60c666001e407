"""Builds the llguidance grammars that constrain a model to a structured output or a tool call."""
