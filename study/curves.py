"""Curves of gain against KL, with intervals that cover the luck of both seeds and prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from study.trials import Trial
from upweight.evaluation.intervals import TAIL, Interval

Floats = NDArray[np.float64]

_RESAMPLES = 2000
_LEVELS = np.linspace(0, 1, 33)[1:]


@dataclass(frozen=True)
class Curve:
    """A method on a task. Both arrays are [seeds, prompts, checkpoints]."""

    gains: Floats
    kls: Floats

    @classmethod
    def of(cls, trials: Sequence[Trial], starts: Sequence[Trial]) -> Self:
        return cls(_table(trials, "reward") - _table(starts, "reward"), _table(trials, "kl"))

    @property
    def points(self) -> tuple[Floats, Floats]:
        """The KL and the gain at each checkpoint."""
        return self.kls.mean((0, 1)), self.gains.mean((0, 1))

    def mean_gain(self, up_to_kl: float) -> float:
        """Along the curve from the starting model, over even steps of the KL's square root.

        Near the start, gain is linear in that root.
        """
        kls, gains = self.points
        roots = np.sqrt(np.maximum.accumulate([0, *kls]))
        return float(np.interp(_LEVELS * np.sqrt(up_to_kl), roots, [0, *gains]).mean())


def shared_kl(one: Curve, other: Curve) -> float:
    """The KL that both reach."""
    return max(min(one.points[0].max(), other.points[0].max()), 0.0)


def lead_at_equal_kl(one: Curve, other: Curve) -> Interval:
    def lead(one: Curve, other: Curve) -> float:
        return one.mean_gain(kl := shared_kl(one, other)) - other.mean_gain(kl)

    return _interval(lead, one, other)


def final_gain(curve: Curve) -> Interval:
    return _interval(lambda one: one.points[1][-1], curve)


def final_lead(one: Curve, other: Curve) -> Interval:
    return final_gain(Curve(one.gains - other.gains, one.kls))


def _interval(statistic: Callable[..., float], *curves: Curve) -> Interval:
    """Paired: a seed gives all the same logs and prompts, and the same numbers to answer with."""
    values = [statistic(*resampled) for resampled in _resamples(curves)]
    low, high = np.quantile(values, [TAIL, 1 - TAIL])
    return Interval(float(statistic(*curves)), float(low), float(high))


def _resamples(curves: Sequence[Curve]) -> Iterator[list[Curve]]:
    random, (seeds, prompts, _) = np.random.default_rng(0), curves[0].gains.shape
    for _ in range(_RESAMPLES):
        drawn = (
            random.integers(seeds, size=(seeds, 1)),
            random.integers(prompts, size=(seeds, prompts)),
        )
        yield [Curve(curve.gains[drawn], curve.kls[drawn]) for curve in curves]


def _table(trials: Sequence[Trial], key: str) -> Floats:
    values = [[[row[key] for row in rows] for rows in trial.answers] for trial in trials]
    return np.array(values, dtype=np.float64).swapaxes(1, 2)
