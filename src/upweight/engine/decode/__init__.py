"""Generating tokens: the sampler, beam search and the key-value caches."""
