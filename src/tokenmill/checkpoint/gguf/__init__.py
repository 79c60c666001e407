"""GGUF files, read as the same config, tokenizer and tensor names that a folder gives."""
