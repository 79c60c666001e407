"""The CPU backend, over the native kernels."""
