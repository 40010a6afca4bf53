"""The fast paths, and their plain twins."""
