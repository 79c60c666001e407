"""Images in the engine."""
