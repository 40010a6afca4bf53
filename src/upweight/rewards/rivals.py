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


def set_win_rates(
    component: Component, scores: list[Score], answers: Sequence[Answer], rivals: Sequence[Answer]
) -> None:
    """Edits `scores`: each answer is ranked beside its rival alone."""
    lacking = set()
    if len(rivals) != len(answers):  # An endpoint may have failed to answer.
        known = {repr(one.prompt): one for one in rivals}
        lacking = {index for index, one in enumerate(answers) if repr(one.prompt) not in known}
        rivals = [known.get(repr(one.prompt), one) for one in answers]
    pairs = enumerate(zip(answers, rivals, strict=True))
    both = [replace(one, context=str(index)) for index, pair in pairs for one in pair]
    name, weight = component.name, component.spec.weight * component.spec.train
    for index, outcome in enumerate(component.outcomes(both)[::2]):
        score, value = scores[index], scores[index].components[name]
        if value is None:
            continue
        won = outcome.value if isinstance(outcome, Scored) and index not in lacking else None
        score = replace(score, components=score.components | {name: won})
        if won is None:
            score = replace(score, failures=score.failures | {name: "outage"})
            score = replace(score, total=None, cause="outage") if weight else score
        elif score.total is not None:
            score = replace(score, total=score.total + weight * (won - value))
        scores[index] = score


def _constant_mean(answers: Sequence[Answer], values: Sequence[float | None]) -> float | None:
    """The mean that every prompt gets, if there is one. Ties would move a ranking's mean."""
    groups = ([v for at in group if (v := values[at]) is not None] for group in by_prompt(answers))
    means = {round(fmean(own), 6) for own in groups if own and len(set(own)) == len(own)}
    return means.pop() if len(means) == 1 else None
