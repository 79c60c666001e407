"""Encoders, which turn pixels into the rows that a text model reads."""
