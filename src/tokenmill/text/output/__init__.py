"""Splits what a model writes into reasoning, text and tool calls, as it is written."""
