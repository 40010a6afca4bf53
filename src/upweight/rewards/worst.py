"""The worst score, which stands in for one that an answer kept the reward from giving."""

from dataclasses import dataclass, field

from upweight.rewards.base import Bounds


@dataclass
class Worst:
    """The range of the scores given so far, by name, for rewards that declare none."""

    seen: dict[str, list[float]] = field(default_factory=dict)

    def note(self, name: str, score: float | None) -> None:
        """Zero is always in the range, so that a failure earns nothing where all scores do."""
        if score is not None:
            low, high = self.seen.get(name, (0.0, 0.0))
            self.seen[name] = [min(low, score), max(high, score)]

    def of(self, name: str, bounds: Bounds | None, is_penalty: bool = False) -> float | None:
        """None for a reward that has scored nothing: then it is broken, and not the answer."""
        if name not in self.seen:
            return None
        low, high = bounds or self.seen[name]
        return high if is_penalty else low
