"""Parses the Markdown that models write, for the terminal and for the chat page."""
