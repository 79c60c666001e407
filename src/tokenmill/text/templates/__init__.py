"""Renders messages to a prompt, after fitting them to what the model's chat template can take."""
