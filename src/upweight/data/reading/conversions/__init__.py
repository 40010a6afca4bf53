"""Rows as other tools and well-known data sets write them, converted to the usual columns."""
