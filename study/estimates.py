"""Figures over seeds, with intervals that cover the luck of both the seeds and the prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from study.trials import Trial
from upweight.evaluation.intervals import RESAMPLES, TAIL, Interval

Grid = NDArray[np.float64]
"""[seeds, prompts]"""


@dataclass(frozen=True)
class Pooled:
    gains: Grid
    kls: Grid
    reward: float
    untrained_gain: float
    distinct_2: float
    reward_calls: int
    seconds: float

    @property
    def gain(self) -> Interval:
        return interval(self.gains)

    @property
    def kl(self) -> Interval:
        return interval(self.kls)

    def against(self, other: "Pooled") -> Interval:
        """Paired: a seed gives both the same logs, and the same random numbers to answer with."""
        return interval(self.gains - other.gains)


def pooled(trials: Sequence[Trial], split: str) -> Pooled:
    found = [trial.measurement(split) for trial in trials]
    return Pooled(
        gains=np.array([one.gains for one in found]),
        kls=np.array([one.kls for one in found]),
        reward=fmean(one.reward for one in found),
        untrained_gain=fmean(one.untrained_gain for one in found),
        distinct_2=fmean(one.distinct_2 for one in found),
        reward_calls=round(fmean(one.reward_calls for one in found)),
        seconds=fmean(one.seconds for one in found),
    )


def interval(values: Grid) -> Interval:
    """A bootstrap that draws the seeds, and apart from them the prompts."""
    random = np.random.default_rng(0)
    seeds, prompts = (random.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in values.shape)
    low, high = np.quantile(((seeds @ values) * prompts).sum(1), [TAIL, 1 - TAIL])
    return Interval(float(values.mean()), float(low), float(high))
