"""Logged calls of a model, with their scores, as conversations."""
