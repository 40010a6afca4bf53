"""What is settled before a model loads: settings, splits, `auto` and memory."""
