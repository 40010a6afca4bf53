"""Processes, sharding, files, the cache and the terminal."""
