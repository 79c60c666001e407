"""Implements the CPU backend on top of the native kernels."""
