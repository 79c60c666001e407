"""Turns the texts that are embedded or scored into token ids."""
