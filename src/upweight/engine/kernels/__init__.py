"""Fused layers and attention."""
