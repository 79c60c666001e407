"""Holds the Triton kernels, each beside its launcher. In none does a row's result depend on the rest of the batch."""
