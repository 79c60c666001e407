"""The CUDA backend: PyTorch holds the tensors, and Triton kernels do the work."""
