"""From files to a typed config and named, memory-mapped tensors."""
