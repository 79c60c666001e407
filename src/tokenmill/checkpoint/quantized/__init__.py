"""Quantized safetensors, read as the nearest format that the kernels have."""
