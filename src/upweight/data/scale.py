"""The one mapping from a file's rewards to the range that the offline objectives need."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from upweight.errors import UserError
from upweight.runtime.terminal import counted, inflected

_WILD_GAP = 20
"""How far an outlier lies from the other rewards, in multiples of their range."""
_WILD_SHARE = 0.01
_FEWEST_TO_TELL = 50


def ordinary_range(rewards: Iterable[float]) -> tuple[float, float]:
    """The lowest and the highest reward, without a few outliers, such as -999 for "unrated".

    An outlier needs a gap, so a long tail is none. Nor is the only value that differs.
    """
    values = sorted(rewards)
    first, last = 0, len(values) - 1
    if len(values) < _FEWEST_TO_TELL:
        return values[first], values[last]
    most = max(int(_WILD_SHARE * len(values)), 1)
    # From the middle outwards, so that one outlier cannot hide another.
    first, last = most, last - most
    while True:
        reach = _WILD_GAP * (values[last] - values[first]) or math.inf
        below = values[first] - values[first - 1] if first else math.inf
        above = values[last + 1] - values[last] if last + 1 < len(values) else math.inf
        if min(below, above) >= reach:
            return values[first], values[last]
        first, last = (first - 1, last) if below <= above else (first, last + 1)


def wild_rewards(rewards: Sequence[float]) -> str:
    """A warning about outliers among the rewards, or "" if there are none."""
    low, high = ordinary_range(rewards) if rewards else (0, 0)
    if not (wild := [reward for reward in rewards if not low <= reward <= high]):
        return ""
    example = max(wild, key=lambda reward: abs(reward - low))
    return (
        f"{len(wild):,} of {counted(len(rewards), 'reward')}, such as {example:g}, "
        f"{inflected(len(wild), 'lies', 'lie')} far from the others, "
        f"which run from {low:g} to {high:g}. If that means unrated, empty those cells."
    )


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
        robust: bool = True,
    ) -> Self:
        """`logits` says that the data's layout stores logits. `max_value` bounds unscaled ones.

        If `robust`, auto leaves outliers out of the fit, and clamps them to the range.
        """
        values = [float(reward) for reward in rewards]
        if not values or not all(map(math.isfinite, values)):
            raise UserError(
                "Every answer needs a finite reward. Name the column with --reward-column, "
                "or add rewards with `upweight score`."
            )
        low, high = min(values), max(values)
        if kind == "auto":
            if robust and not logits and not 0 <= low <= high <= (max_value or 1.0):
                low, high = ordinary_range(values)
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

    @property
    def _is_flat(self) -> bool:
        """A range that is only rounding must not be stretched to 0 to 1."""
        return math.isclose(self.low, self.high, rel_tol=5e-7, abs_tol=1e-12)

    def _unclamped(self, raw: float) -> float:
        if self.kind == "none":
            return float(raw)
        if self.kind == "sigmoid":
            return math.exp(min(raw, 0.0)) / (1 + math.exp(-abs(raw)))
        if self._is_flat:
            return float(raw >= self.low)
        return (raw - self.low) / (self.high - self.low)

    def describe(self) -> str:
        if self._is_flat:
            return f"Every reward is {self.low:g}, which counts as {self(self.low):.3g}."
        span = f"Rewards from {self.low:g} to {self.high:g}"
        if self.kind == "none" and (self.low < 0 or self.high > self.max_value):
            return f"{span} are clamped to between 0 and {self.max_value:g}."
        if self.kind == "none":
            return f"{span} are used as they are, out of {self.max_value:g}."
        how = "by a sigmoid" if self.kind == "sigmoid" else "linearly"
        return f"{span} are mapped {how} to between {self(self.low):.3g} and {self(self.high):.3g}."
