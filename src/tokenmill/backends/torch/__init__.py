"""Implements the CUDA backend, in which PyTorch holds the tensors and Triton kernels do the work."""
