"""The published pipelines in small, each beside its baselines."""
