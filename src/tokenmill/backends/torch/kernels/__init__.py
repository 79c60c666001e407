"""Triton kernels, each beside the function that launches it. None lets a row depend on its neighbours."""
