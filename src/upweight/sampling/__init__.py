"""Generating completions, and scoring them."""
