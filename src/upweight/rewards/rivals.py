"""Measuring a model by a reward that compares a prompt's answers with each other.

Among one model's answers, such a reward has the same mean for any model. So they are scored
beside the starting model's, and credited with the lead that they take.
"""

from collections.abc import Callable, Sequence
from statistics import fmean

from upweight.data.records import Answer
from upweight.rewards.base import by_prompt

Values = Sequence[float | None]


def leads(
    score: Callable[[Sequence[Answer]], Values],
    answers: Sequence[Answer],
    values: Values,
    start: Callable[[], Sequence[Answer]],
) -> list[float]:
    """Each answer's lead on the starting model's. Zero if `values` already tell models apart."""
    none = [0.0] * len(answers)
    if (mean := _constant_mean(answers, values)) is None:
        return none
    rivals = start()
    if [one.text for one in rivals] == [one.text for one in answers]:
        return none
    if _constant_mean(rivals, score(rivals)) != mean:
        return none
    # They take turns to go first, since a judge may favour a place.
    pairs = list(enumerate(zip(answers, rivals, strict=True)))
    both = iter(score([one for turn, pair in pairs for one in pair[:: (-1) ** turn]]))
    scored = [(next(both), next(both))[:: (-1) ** turn] for turn, _ in pairs]
    return [0.0 if new is None or old is None else new - old for new, old in scored]


def _constant_mean(answers: Sequence[Answer], values: Values) -> float | None:
    """The mean that every prompt gets, if there is one. Ties would move a ranking's mean."""
    groups = ([v for at in group if (v := values[at]) is not None] for group in by_prompt(answers))
    means = {round(fmean(own), 6) for own in groups if own and len(set(own)) == len(own)}
    return means.pop() if len(means) == 1 else None
