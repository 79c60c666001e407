"""Reads the images in messages, prepares their pixels, and places their tokens in the prompt."""
