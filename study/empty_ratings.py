"""How often ratings that say nothing of an answer's content would allow the verdict a claim."""

from collections.abc import Callable, Sequence
from random import Random

from study.rows import Row
from upweight.data.rating_model import Exchange, RatingModel
from upweight.data.records import as_messages
from upweight.evaluation.records import Output
from upweight.evaluation.replay import replay_of

REPEATS = 20


def shuffled(answers: Sequence[str], draws: Random) -> list[float]:
    return draws.sample([float(place % 2) for place in range(len(answers))], len(answers))


def by_length(answers: Sequence[str], draws: Random) -> list[float]:
    """The longer ones are liked, from a bar drawn at random, and 15% are then flipped."""
    bar = sorted(map(len, answers))[round(draws.uniform(0.3, 0.7) * len(answers))]
    return [float((len(answer) >= bar) != (draws.random() < 0.15)) for answer in answers]


def claims(
    rows: Sequence[Row],
    rater: Callable[[Sequence[str], Random], list[float]],
    answers: Sequence[Output],
) -> int:
    """Of `REPEATS`: any prediction at all, or a replay of `answers` that is rated higher."""
    exchanges, draws = [Exchange(row["prompt"], row["completion"]) for row in rows], Random(0)
    keys = {as_messages(one.prompt)[-1]["content"]: one.key for one in answers}
    said, count = [(keys.get(prompt, ""), answer) for prompt, answer in exchanges], 0
    for _ in range(REPEATS):
        model = RatingModel(exchanges, rater([one.answer for one in exchanges], draws))
        replay = replay_of(model, said, answers)
        count += model.predicts(beyond_length=True) or bool(
            replay and replay.low > replay.by_length
        )
    return count
