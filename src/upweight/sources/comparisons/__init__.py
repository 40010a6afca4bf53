"""Pairs and rankings of answers."""
