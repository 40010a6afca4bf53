"""Pairs and rankings of answers, and answers that are labelled as good or bad."""
