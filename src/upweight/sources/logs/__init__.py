"""Logged answers, weighed by their rewards or advantages."""
