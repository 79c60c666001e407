"""Implements OpenAI's completions, chat completions and model list."""
