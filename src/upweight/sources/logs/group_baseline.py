"""A baseline without a model: the other answers to the same prompt."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from upweight.losses.numerics import ROUNDING

_TINY = 1e-12


@dataclass(frozen=True)
class Grouped:
    """Rewards, each with the number of its prompt."""

    rewards: NDArray[np.float64]
    prompts: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Iterable[tuple[Hashable, float]]) -> Self:
        numbers: dict[Hashable, int] = {}
        pairs = [(numbers.setdefault(prompt, len(numbers)), reward) for prompt, reward in rows]
        table = np.array(pairs, dtype=np.float64).reshape(-1, 2)
        return cls(table[:, 1], table[:, 0].astype(np.int64))

    @property
    def siblings(self) -> NDArray[np.int64]:
        """For each answer, how many others its prompt has."""
        return np.bincount(self.prompts)[self.prompts] - 1

    def of_siblings(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each answer, the sum of its siblings' values."""
        return np.bincount(self.prompts, values)[self.prompts] - values

    def without_rounding(self, gaps: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sets to 0 the differences that are within the rewards' rounding error."""
        return np.where(np.abs(gaps) > ROUNDING * np.abs(self.rewards) + _TINY, gaps, 0.0)


@dataclass(frozen=True)
class GroupBaseline:
    """The siblings' mean, trusted as far as prompts really differ, and otherwise the overall mean.

    Where prompts are all alike, a few siblings would only add their noise to the advantage.
    """

    mean: float
    prompt_share: float
    """The share of the rewards' variance that is due to the prompt."""

    @classmethod
    def fit(cls, train: Grouped) -> Self:
        mean = float(train.rewards.mean())
        gaps = train.rewards - mean
        within_prompt = gaps - (gaps + train.of_siblings(gaps)) / (train.siblings + 1)
        if train.siblings.any() and not train.without_rounding(within_prompt).any():
            return cls(mean, 1.0)  # Any less would give equal siblings an advantage.
        # Siblings have only their prompt in common, so their covariance is its variance.
        covariance = (gaps @ train.of_siblings(gaps)) / max(train.siblings.sum(), 1)
        variance = gaps.var()
        return cls(mean, float(np.clip(covariance / variance, 0, 1)) if variance else 0.0)

    def advantages(self, answers: Grouped) -> list[float]:
        gaps, share = answers.rewards - self.mean, self.prompt_share
        # The expected value of a prompt, given n siblings that each carry noise of 1 - share.
        trust = share / np.maximum(share * answers.siblings + 1 - share, _TINY)
        return answers.without_rounding(gaps - trust * answers.of_siblings(gaps)).tolist()
