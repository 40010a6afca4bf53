"""The comparisons that data holds, and how well a model agrees with them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.evaluation.intervals import mean_interval
from upweight.methods.base import Measured
from upweight.settings.train import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Ranking:
    example: int
    places: Sequence[int]
    """Indices of the example's completions, best first."""


def rankings_of(examples: Sequence[Example]) -> list[Ranking]:
    """Each row that compares answers, in its own order. A prompt's single scored answers are
    ranked by reward, leaving out those that tie with an earlier one.
    """
    rankings = []
    for index, example in enumerate(examples):
        compared: dict[int, list[int]] = defaultdict(list)
        scored: dict[float, int] = {}
        for place, completion in enumerate(example.completions):
            if completion.ranking is not None:
                compared[completion.ranking].append(place)
            elif completion.reward is not None:
                scored.setdefault(completion.reward, place)
        by_reward = [scored[reward] for reward in sorted(scored, reverse=True)]
        rankings += [Ranking(index, p) for p in (*compared.values(), by_reward) if len(p) > 1]
    return rankings


def pairs_of(rankings: Sequence[Ranking]) -> list[Ranking]:
    """The best answer of each ranking against each of the others."""
    return [Ranking(r.example, [r.places[0], worse]) for r in rankings for worse in r.places[1:]]


def distinct(
    rankings: Sequence[Ranking], tokens: Callable[[int, int], Sequence[int]], announce: bool
) -> list[Ranking]:
    """Without those whose answers all have the same tokens, as truncation can make them."""
    kept = [r for r in rankings if len({tuple(tokens(r.example, p)) for p in r.places}) > 1]
    if announce and len(kept) < len(rankings):
        log.warning("Left out %d comparisons of identical tokens.", len(rankings) - len(kept))
    if announce and not kept:
        raise UserError("Every comparison is of identical tokens. Raise --max-completion-tokens.")
    return kept


def require_rankings(settings: TrainSettings, splits: Splits) -> None:
    if not rankings_of(splits.train):
        raise UserError(
            f"{settings.method} learns from comparisons, and {settings.data} holds none. Give "
            "chosen and rejected columns, or several answers to a prompt with different rewards."
        )


def agreement(
    examples: Sequence[Example], rankings: Sequence[Ranking], scores: Sequence[Sequence[float]]
) -> Measured:
    """How often `scores`, and how often mere length, put a pair in order. A tie counts half."""
    right: dict[int, list[float]] = defaultdict(list)
    longer: dict[int, list[float]] = defaultdict(list)
    for ranking, scored in zip(rankings, scores, strict=True):
        completions = examples[ranking.example].completions
        right[ranking.example] += _wins(scored)
        longer[ranking.example] += _wins([len(completions[p].text) for p in ranking.places])
    by_prompt = {
        name: [fmean(wins) for wins in outcomes.values()]
        for name, outcomes in (("accuracy", right), ("longer_wins", longer))
    }
    return Measured(
        {name: fmean(values) for name, values in by_prompt.items()},
        {name: mean_interval(values) for name, values in by_prompt.items()},
    )


def _wins(scores: Sequence[float]) -> list[float]:
    return [0.5 if a == b else float(a > b) for a, b in combinations(scores, 2)]
