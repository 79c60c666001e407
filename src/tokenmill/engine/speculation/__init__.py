"""Guesses at the next tokens, which one step then checks all at once. No answer depends on them."""
