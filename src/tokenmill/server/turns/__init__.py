"""What the Responses and Anthropic dialects share: each asks for one turn, and gets it as typed blocks."""
