"""Tokens to text and back: tokenizer, detokenizer, stop strings and chat templates."""
