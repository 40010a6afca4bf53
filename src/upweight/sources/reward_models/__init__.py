"""Rankings or scores, for a reward model to learn."""
