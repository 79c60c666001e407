"""Converts between text and tokens: the tokenizer, chat templates, output parsers and grammars."""
