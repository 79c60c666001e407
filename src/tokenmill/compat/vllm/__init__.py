"""The far side of the C ABI."""
