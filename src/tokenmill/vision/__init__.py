"""From what a message says of a picture to its pixels, and to its place in the prompt."""
