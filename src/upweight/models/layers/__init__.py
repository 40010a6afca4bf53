"""Layers that are added to a base model: adapters, single tokens, a value head, image fusion."""
