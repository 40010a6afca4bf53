from upweight.sources.comparisons.source import Labels

__all__ = ["Labels"]
