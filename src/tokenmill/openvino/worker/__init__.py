"""Runs openvino-genai, in a process of its own."""
