"""How often ratings that say nothing of an answer's content would allow the verdict a claim."""

from collections.abc import Callable, Sequence
from random import Random

from study.rows import Row
from upweight.data.rating_model import Exchange, RatingModel

REPEATS = 20


def shuffled(answers: Sequence[str], draws: Random) -> list[float]:
    return draws.sample([float(place % 2) for place in range(len(answers))], len(answers))


def by_length(answers: Sequence[str], draws: Random) -> list[float]:
    """The longer ones are liked, from a bar drawn at random, and 15% are then flipped."""
    bar = sorted(map(len, answers))[round(draws.uniform(0.3, 0.7) * len(answers))]
    return [float((len(answer) >= bar) != (draws.random() < 0.15)) for answer in answers]


def claims(rows: Sequence[Row], rater: Callable[[Sequence[str], Random], list[float]]) -> int:
    """Of `REPEATS`. No claim is made without a prediction, whatever a model writes."""
    exchanges, draws = [Exchange(row["prompt"], row["completion"]) for row in rows], Random(0)
    ratings = (rater([one.answer for one in exchanges], draws) for _ in range(REPEATS))
    return sum(RatingModel(exchanges, own).predicts(beyond_length=True) for own in ratings)
