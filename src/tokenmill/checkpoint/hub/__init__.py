"""Downloads models from the Hugging Face Hub, into its usual cache or into a repository of plain folders."""
