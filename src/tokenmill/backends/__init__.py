"""Defines the `Ops` and `Backend` interfaces, and implements them for each device."""
