"""The one mapping from a file's rewards to the range that the offline objectives need."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from upweight.errors import UserError


@dataclass(frozen=True, slots=True)
class RewardScale:
    """Maps raw rewards into [0, max_value]. `low` and `high` are the extremes it was fitted on."""

    kind: Literal["none", "sigmoid", "minmax"]
    low: float
    high: float
    max_value: float = 1.0

    @classmethod
    def fit(
        cls,
        rewards: Iterable[float],
        kind: Literal["auto", "none", "clamp", "sigmoid", "minmax"] = "auto",
        logits: bool = False,
        max_value: float | None = None,
    ) -> Self:
        """`logits` says that the data's layout stores logits. `max_value` bounds unscaled ones."""
        values = [float(reward) for reward in rewards]
        if not values or not all(map(math.isfinite, values)):
            raise UserError(
                "Every answer needs a finite reward. Name the column with --reward-column, "
                "or add rewards with `upweight score`."
            )
        low, high = min(values), max(values)
        if kind == "auto":
            in_range = low >= 0 and high <= (max_value or 1.0)
            kind = "sigmoid" if logits else "none" if in_range else "minmax"
        if kind == "clamp":
            return cls("none", low, high, max_value or max(high, 1.0))
        if kind != "none":
            return cls(kind, low, high)
        if low < 0:
            raise UserError(
                f"Rewards go down to {low:g}, and a negative weight would push an answer down "
                "without limit. Use --reward-scale minmax or clamp, or sigmoid if they are logits."
            )
        if max_value is not None and high > max_value:
            raise UserError(
                f"Rewards go up to {high:g}, above --max-value {max_value:g}. "
                "Raise it, or use --reward-scale minmax."
            )
        return cls(kind, low, high, max_value or max(high, 1.0))

    def __call__(self, raw: float) -> float:
        if math.isnan(raw):
            return raw  # A missing reward must never pass for a low one.
        return min(max(self._unclamped(raw), 0.0), self.max_value)

    def _unclamped(self, raw: float) -> float:
        if self.kind == "none":
            return float(raw)
        if self.kind == "sigmoid":
            return math.exp(min(raw, 0.0)) / (1 + math.exp(-abs(raw)))
        if self.low == self.high:
            return float(raw >= self.high)
        return (raw - self.low) / (self.high - self.low)

    def describe(self) -> str:
        if self.low == self.high:
            return f"Every reward is {self.low:g}, which counts as {self(self.low):.3g}."
        span = f"Rewards from {self.low:g} to {self.high:g}"
        if self.kind == "none" and (self.low < 0 or self.high > self.max_value):
            return f"{span} are clamped to between 0 and {self.max_value:g}."
        if self.kind == "none":
            return f"{span} are used as they are, out of {self.max_value:g}."
        how = "by a sigmoid" if self.kind == "sigmoid" else "linearly"
        return f"{span} are mapped {how} to between {self(self.low):.3g} and {self(self.high):.3g}."
