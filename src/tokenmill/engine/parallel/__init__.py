"""One model over several processes. The engine stays in its own, and sees them all as one backend."""
