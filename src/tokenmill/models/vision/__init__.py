"""Holds the vision encoders, which turn pixels into embeddings for a text model."""
