"""From a folder's tokenizer files to the tokenizer that transformers' AutoTokenizer would build."""
