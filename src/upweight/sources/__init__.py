"""Where groups and their advantages come from.

Each folder has a `source.py`, which describes it without importing torch, and the loader that it
opens for a run.
"""
