"""Implements the Python worker behind the C ABI."""
