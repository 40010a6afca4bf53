"""Public data sets: their converters, prompt layouts, rewards and selection metrics."""
