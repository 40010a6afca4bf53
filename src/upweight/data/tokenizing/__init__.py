"""From `Example`s to token ids and loss masks."""
