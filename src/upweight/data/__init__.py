"""File to rows to examples to token groups. Nothing here imports torch."""
