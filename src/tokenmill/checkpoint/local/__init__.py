"""Finds the models that are on this machine, and knows them by name."""
