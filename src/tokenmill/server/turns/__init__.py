"""Holds what the Responses and Messages dialects share: each asks for one turn, and gets it as typed blocks."""
