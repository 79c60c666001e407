"""Drafts the next tokens, which one step then verifies all at once. No answer depends on a draft."""
