"""The decoder of packed causal models, on every device."""
