"""Reads GGUF files as the same config, tokenizer and tensor names that a Hugging Face folder gives."""
