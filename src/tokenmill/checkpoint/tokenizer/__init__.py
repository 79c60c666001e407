"""Builds from a folder's files the tokenizer that transformers' AutoTokenizer would build."""
