"""Answers of several turns, with tools and an environment."""
