"""Single answers that are marked as good or bad."""
