"""Metrics, intervals, warnings and the report."""
