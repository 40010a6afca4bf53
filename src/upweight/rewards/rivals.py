"""Measuring a model by a reward that compares a prompt's answers with each other.

Among one model's answers, such a reward has the same mean for any model. So each answer is scored
beside the starting model's, and the difference, its lead, is added to its score.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from upweight.data.records import Answer
from upweight.rewards.base import Score, by_prompt
from upweight.rewards.outcomes import Component, Scored


def add_leads(
    component: Component,
    scores: list[Score],
    answers: Sequence[Answer],
    start: Callable[[], Sequence[Answer]],
) -> None:
    """Edits `scores`, unless they already tell models apart. `start` gives the rival answers."""

    def values(some: Sequence[Answer]) -> list[float | None]:
        return [one.value if isinstance(one, Scored) else None for one in component.outcomes(some)]

    name = component.name
    if (mean := _constant_mean(answers, [score.components[name] for score in scores])) is None:
        return
    rivals = start()
    are_same = [one.text for one in rivals] == [one.text for one in answers]
    if are_same or _constant_mean(rivals, values(rivals)) != mean:
        return
    # They take turns to go first, since a judge may favour a position.
    pairs = enumerate(zip(answers, rivals, strict=True))
    both = iter(values([one for index, pair in pairs for one in pair[:: (-1) ** index]]))
    for index, score in enumerate(scores):
        new, old = (next(both), next(both))[:: (-1) ** index]
        if new is not None and old is not None and (value := score.components[name]) is not None:
            lead = new - old
            total = None if score.total is None else score.total + component.spec.weight * lead
            own = score.components | {name: value + lead}
            scores[index] = replace(score, total=total, components=own)


def _constant_mean(answers: Sequence[Answer], values: Sequence[float | None]) -> float | None:
    """The mean that every prompt gets, if there is one. Ties would move a ranking's mean."""
    groups = ([v for at in group if (v := values[at]) is not None] for group in by_prompt(answers))
    means = {round(fmean(own), 6) for own in groups if own and len(set(own)) == len(own)}
    return means.pop() if len(means) == 1 else None
