"""Evidence from held-out answers that a model wrote again, where words predict no rating."""

import random
from dataclasses import replace

import pytest
from rated_chats import drawn, rated

from upweight.evaluation.records import Output
from upweight.evaluation.results import conclude


def summary(seed, writes_again, rater=None, held_out=40, seen=False):
    (rows, cases, _), draws = drawn("order number", seed), random.Random(seed)
    ratings = [rater(r["completion"], draws) if rater else r["stars"] > 3 for r in rows]
    logs = [rated(r["prompt"], r["completion"], it) for r, it in zip(rows, ratings, strict=True)]
    after = [Output(c.prompt, c.logged if writes_again(c) else "Other.") for c in cases[:held_out]]
    return conclude(after=[replace(one, seen=seen) for one in after], logs=logs).summary


def is_right(case):
    return case.is_right(case.logged)


def test_right_answers_are_found_better_and_near_misses_worse():
    right = summary(100, is_right, held_out=80)
    assert right.verdict.startswith("The model writes answers that were rated higher. For ")
    assert right.replay.low < 0.85 < right.replay.high
    assert (right.outcome, right.predicted_rating) == ("not_measured", None)
    wrong = summary(100, lambda case: "Done" in case.logged and not is_right(case), held_out=80)
    assert wrong.verdict.startswith("The model writes answers that were rated lower")


def test_trained_prompts_and_a_few_matches_prove_nothing():
    assert summary(100, is_right, seen=True).replay is None
    assert summary(100, lambda _: True, held_out=5).replay is None


@pytest.mark.parametrize(
    "rater",
    [
        lambda text, draws: draws.random() < 0.5,
        lambda text, draws: (len(text) > 26) != (draws.random() < 0.15),
    ],
    ids=["shuffled", "by length"],
)
def test_ratings_that_say_nothing_beyond_length_rarely_give_a_claim(rater):
    found = [summary(seed, is_right, rater) for seed in range(100, 120)]
    assert sum(bool(one.replay) for one in found) >= 18
    assert sum("rated higher" in one.verdict for one in found) <= 1
