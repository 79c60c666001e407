"""From what a message says of an image to its pixels, and to its place in the prompt."""
