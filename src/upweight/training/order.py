"""Which items an update takes. It depends on the seed and the step alone, so nothing is stored."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def shuffled_batch(count: int, size: int, seed: int, step: int) -> list[int]:
    """Shuffled passes over `count` items. The last batch of a pass may be short."""
    epoch, batch = divmod(step, math.ceil(count / size))
    return _permutation(count, seed, epoch)[batch * size : (batch + 1) * size].tolist()


class WeightedDraws:
    """Draws with replacement, in proportion to weight. Zero weight is never drawn."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._eligible = np.flatnonzero(weights)
        self._cumulative = np.cumsum(np.asarray(weights)[self._eligible])

    def batch(self, size: int, seed: int, step: int) -> list[int]:
        points = np.random.default_rng([seed, step]).random(size) * self._cumulative[-1]
        return self._eligible[np.searchsorted(self._cumulative, points)].tolist()


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
