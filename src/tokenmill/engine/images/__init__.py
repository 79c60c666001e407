"""Pictures in the engine."""
