"""Comparing checkpoints by the metric that chooses a run's best model."""

import math
from collections.abc import Mapping, Sequence

from upweight.evaluation.agreement import CHANCE, Place, RatedPairs
from upweight.evaluation.intervals import TAIL
from upweight.rewards.total import by_unique_name
from upweight.settings.rewards import RewardSpec

AGREEMENT = "agreement"
GOOD_MODEL = 0.9
"""Ratings are too few to choose by if even this agreement with them could be chance."""

_LUCKY_RUNS = 0.04
"""The share of runs on meaningless ratings in which some checkpoint may pass for learning."""
_LOWER_IS_BETTER = ("loss", "nll", "perplexity", "repetition", "num_fail")


def tail_for(steps: int, eval_every: int) -> float:
    """Each validation is one more chance to be lucky, so each must be that much stricter."""
    return min(_LUCKY_RUNS / math.ceil(max(steps, 1) / max(eval_every, 1)), TAIL)


def agreement_scores(
    pairs: RatedPairs, log_ratios: Mapping[Place, float], tail: float
) -> tuple[float, float]:
    """A checkpoint's score, and what a later one must score to take its place.

    One that chance could explain never wins. A later one wins unless it is clearly worse, since
    agreement reaches 100% long before the model's own answers change.
    """
    if pairs.agreement(log_ratios, tail).low <= CHANCE:
        return -math.inf, -math.inf
    found = pairs.agreement(log_ratios)
    return found.mean, found.low


def lower_is_better(name: str, rewards: Sequence[RewardSpec]) -> bool:
    """True of losses, and of a reward whose weight makes it a penalty."""
    if spec := by_unique_name(rewards).get(name.partition("reward/")[2]):
        return spec.weight < 0
    return name.endswith(_LOWER_IS_BETTER)
