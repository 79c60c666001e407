"""From messages to a prompt, through whatever the model's chat template can take."""
