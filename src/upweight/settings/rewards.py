"""Which rewards to call."""

from typing import Any

from upweight.settings.base import Location, Settings, Several


class RewardSettings(Settings):
    reward: Several[Any] = []
    """hf:MODEL[:LABEL], FILE.py:FUNCTION or a built-in's name. Several are summed."""
    cache_dir: Location | None = None
    """Where to keep costly results, to share them between runs."""
