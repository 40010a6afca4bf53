"""The comparisons that data holds."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from upweight.data.records import Completion, Example
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.train import TrainSettings
from upweight.sources.source import Selection

log = logging.getLogger(__name__)


def rankings_of(examples: Sequence[Example]) -> list[Selection]:
    """The rankings that rows give, and for each prompt one of its scored single answers.

    No ranking holds two answers that tie.
    """
    return [
        Selection(index, places)
        for index, example in enumerate(examples)
        for tiers in _tiers(example.completions)
        if len(tiers) > 1
        for places in _untied(tiers)
    ]


def pairs_of(rankings: Sequence[Selection]) -> list[Selection]:
    """The best answer of each ranking against each of the others."""
    pairs = (Selection(r.example, (r.places[0], worse)) for r in rankings for worse in r.places[1:])
    return list(dict.fromkeys(pairs))


def distinct(
    rankings: Sequence[Selection], tokens: Callable[[int, int], Sequence[int]], announce: bool
) -> list[Selection]:
    """Drops the rankings whose answers all have the same tokens, as after truncation."""
    kept = [r for r in rankings if len({tuple(tokens(r.example, p)) for p in r.places}) > 1]
    if announce and len(kept) < len(rankings):
        dropped = counted(len(rankings) - len(kept), "comparison")
        log.warning("Left out %s whose answers are the same, or are cut to the same.", dropped)
    if announce and not kept:
        raise UserError(
            "Every comparison's answers are the same, or are cut to the same. "
            "Raise --max-completion-tokens."
        )
    return kept


def require_rankings(settings: TrainSettings, splits: Splits) -> None:
    if not rankings_of(splits.train):
        raise UserError(
            f"{settings.method} learns from comparisons, and {settings.data} holds none. Give "
            "chosen and rejected columns, or several answers to a prompt with different rewards."
        )


def _tiers(completions: Sequence[Completion]) -> Iterator[list[list[int]]]:
    """For each set of compared answers, their places from best to worst, with ties together."""
    rows: dict[int, list[int]] = defaultdict(list)
    scored: dict[float, list[int]] = defaultdict(list)
    for place, one in enumerate(completions):
        if one.ranking is not None:
            rows[one.ranking].append(place)
        elif one.reward is not None:
            scored[one.reward].append(place)

    def level(place: int) -> object:
        # A chosen answer stays above a rejected one, whatever their scores.
        one = completions[place]
        return place if one.reward is None else (one.reward, one.rejected)

    for row in rows.values():
        yield [list(tied) for _, tied in groupby(row, level)]
    yield [scored[reward] for reward in sorted(scored, reverse=True)]


def _untied(tiers: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """The fewest rankings that use every answer, each with at most one of a tier."""
    best, *middle, worst = tiers
    for turn in range(max(map(len, tiers))):
        between = (tier[turn] for tier in middle if turn < len(tier))
        yield best[turn % len(best)], *between, worst[turn % len(worst)]
