"""Holds what the API reference says beyond the routes' own fields: examples, and the shapes of the answers."""
