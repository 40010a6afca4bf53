"""Asking a server, a local model or a person to grade, compare or correct answers."""
