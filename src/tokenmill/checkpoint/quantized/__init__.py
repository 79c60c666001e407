"""Reads quantized safetensors as the nearest format that the kernels have."""
