"""The models of a run: the policy, its reference, critics, and which weights train."""
