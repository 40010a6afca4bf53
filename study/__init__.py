"""Which method to pick: the study behind docs/results.md. `make study` runs it."""
