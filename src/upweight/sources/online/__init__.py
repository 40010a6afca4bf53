"""The policy's own samples, scored by a reward."""
