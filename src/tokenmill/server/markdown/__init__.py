"""Renders Markdown for the chat page."""
