"""Holds the model families, each written once against `Ops`."""
