"""Every setting, defined once for flags, recipes and Python. Nothing here imports torch."""
