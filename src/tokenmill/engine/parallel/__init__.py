"""Runs one model over several processes, called ranks. The engine sees them all as one backend."""
