"""Encodes images between steps, and places their features among a prompt's tokens."""
