"""Sampling and scoring on stock vLLM servers."""
