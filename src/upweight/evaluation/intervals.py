"""95% intervals over prompts. Several answers to one prompt count as one observation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from upweight.evaluation.records import (
    Output,
    Statistic,
    failures_as,
    is_number,
    prompt_means,
    prompt_scores,
    score_range,
)
from upweight.rewards.base import Bounds

TAIL = 0.025
Z = NormalDist().inv_cdf(1 - TAIL)
"""The half-width of a normal 95% interval, in standard errors."""
RESAMPLES = 4000
ENOUGH_PROMPTS = 6
"""Five prompts all move the same way by chance once in 16, which is more often than 5%."""


@dataclass(frozen=True, slots=True)
class Interval:
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def within(self, low: float, high: float) -> "Interval":
        return Interval(
            self.mean, min(max(self.low, low), self.mean), max(min(self.high, high), self.mean)
        )

    def including(self, *values: float) -> "Interval":
        return Interval(self.mean, min(self.low, *values), max(self.high, *values))


def mean_interval(values_per_prompt: Iterable[float]) -> Interval | None:
    """The mean of one value per prompt. None for fewer than two, which show no spread."""
    values = [value for value in map(float, values_per_prompt) if is_number(value)]
    if len(values) < 2:
        return None
    if set(values) <= {0, 0.5, 1}:  # A bootstrap of nothing but wins would give [1, 1].
        return wilson(fmean(values), len(values))
    found = _bootstrap(values)
    is_sweep = len(set(values)) == 1 and len(values) >= ENOUGH_PROMPTS
    return _with_unseen_zeros(found, len(values)) if is_sweep else found


def share_interval(shares_per_prompt: Iterable[float]) -> Interval | None:
    """For an accuracy or a win rate, which cannot leave 0 to 1."""
    found = mean_interval(shares_per_prompt)
    return found and found.within(0.0, 1.0)


def reward_interval(values_per_prompt: Iterable[float], bounds: Bounds) -> Interval | None:
    """Within the reward's range. Equal values leave room for other prompts to score anything."""
    values = list(values_per_prompt)
    if (found := mean_interval(values)) is None:
        return None
    if len(set(values)) == 1:
        share = _unseen_share(len(values))
        found = found.including(*(found.mean + share * (end - found.mean) for end in bounds))
    return found.within(*bounds)


def paired_gain(
    before: Sequence[Output],
    after: Sequence[Output],
    component: str | None = None,
    bounds: Bounds | None = None,
) -> Interval | None:
    """The change in reward, or in one component, on the prompts scored on both sides."""

    def changes(old: Sequence[Output], new: Sequence[Output]) -> list[float]:
        return paired_changes(prompt_scores(old, component), prompt_scores(new, component))

    if (gain := change_interval(moves := changes(before, after))) is None:
        return None
    low, high = score_range([*before, *after], bounds, component)
    span = high - low
    if np.count_nonzero(moves) < min(ENOUGH_PROMPTS, len(moves) / 2):
        # So few changes say little of their size on other prompts.
        gain = gain.including(*(sign * span * _unseen_share(len(moves)) for sign in (-1, 1)))
    if low < 0 and component is None and any(output.failed for output in after):
        # Among scores below zero, the lowest so far is only a guess at the worst.
        lower = failures_as(before, low - span), failures_as(after, low - span)
        gain = gain.including((change_interval(changes(*lower)) or gain).low)
    return gain.within(-span, span)


def clear_change(
    before: Sequence[Output], after: Sequence[Output], read: Statistic
) -> tuple[float, float] | None:
    """A statistic's means before and after, if the interval of its change excludes zero."""
    old, new = prompt_means(before, read), prompt_means(after, read)
    move = change_interval(paired_changes(old, new))
    if move is None or move.low <= 0 <= move.high:
        return None
    return fmean(old.values()), fmean(new.values())


def paired_changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[float]:
    """After minus before for each shared prompt. Sorted, so that the bootstrap is repeatable."""
    return [after[key] - before[key] for key in sorted(before.keys() & after.keys())]


def change_interval(changes: Sequence[float]) -> Interval | None:
    """The mean of one change per prompt. If very few changed, it always includes zero."""
    if len(changes) < 2:
        return None
    interval = _with_unseen_zeros(_bootstrap(changes), len(changes))
    if np.count_nonzero(changes) >= ENOUGH_PROMPTS:
        return interval
    return interval.including(0.0)


def _bootstrap(values: Sequence[float]) -> Interval:
    """The percentile bootstrap, too narrow on small samples, so widened to Student's interval."""
    from scipy import stats

    sample, count, mean = np.array(values), len(values), fmean(values)
    batch = max(1, 2**20 // count)  # bounds memory
    low, high = stats.bootstrap(
        [sample], np.mean, n_resamples=RESAMPLES, batch=batch, method="percentile", rng=0
    ).confidence_interval
    margin = stats.t.ppf(1 - TAIL, count - 1) * sample.std(ddof=1) / math.sqrt(count)
    return Interval(mean, float(min(low, mean - margin)), float(max(high, mean + margin)))


def _with_unseen_zeros(interval: Interval, count: int) -> Interval:
    """Allow for prompts that score 0: after 16 wins of 16, a fifth of all prompts still may."""
    return interval.including(interval.mean * (1 - _unseen_share(count)))


def _unseen_share(count: int) -> float:
    """The upper 95% bound on the share of a kind of prompt that none of `count` was."""
    return wilson(0.0, count).high


def wilson(share: float, count: float) -> Interval:
    pull = Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # The clamps only remove rounding error at a share of 0 or 1.
    low, high = min(share, centre - margin), max(share, centre + margin)
    return Interval(share, max(0.0, low), min(1.0, high))
