"""Where groups and their advantages come from.

Each folder's `source.py` describes it without importing torch, and opens a loader for a run.
Logs, comparisons and labels share the one in `offline.py`, and give it only their `Rows`.
"""
