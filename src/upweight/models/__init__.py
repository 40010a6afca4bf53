"""Policies, adapters, heads and quantization."""
