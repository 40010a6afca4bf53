"""The statistic and the choice of a checkpoint, simulated without a model."""

from dataclasses import astuple

import numpy as np
import pytest
from pytest import approx

from upweight.data.records import Completion, Example
from upweight.evaluation.agreement import CHANCE, RatedPairs
from upweight.evaluation.intervals import wilson

VALIDATIONS = 4


def rated(ratings, lengths):
    """One row for each prompt, and one column for each of its answers."""
    ratings, lengths = (np.reshape(part, (len(part), -1)) for part in (ratings, lengths))
    examples = [
        Example(f"p{n}", [Completion("x" * size, float(r)) for r, size in zip(*row, strict=True)])
        for n, row in enumerate(zip(ratings, lengths, strict=True))
    ]
    return RatedPairs(examples, lengths.tolist())


def placed(scores):
    return dict(np.ndenumerate(np.reshape(scores, (len(scores), -1))))


def kept(pairs, checkpoints):
    """As the loop chooses. 0 is the starting model."""
    best, to_beat = 0, CHANCE
    for step, scores in enumerate(checkpoints, start=1):
        score, bar = pairs.checkpoint_scores(placed(scores))
        if score > to_beat:
            best, to_beat = step, max(to_beat, bar)
    return best


RATERS = {
    "shuffled thumbs": lambda size, random: random.random(size.shape) < 0.5,
    "shuffled, mostly up": lambda size, random: random.random(size.shape) < 0.85,
    "shuffled stars": lambda size, random: random.integers(1, 6, size.shape),
    "the long ones": lambda size, random: size > 40,
    "by length": lambda size, random: size,
    "mostly the short ones": lambda size, random: (
        np.log(size) < random.normal(3.7, 0.4, size.shape)
    ),
    "the middling ones": lambda size, random: abs(np.log(size) - 3.7) < 0.4,
}


def share_of_runs(rater, shape, signal=0.0, runs=200):
    """Those that claim agreement, and those that keep the trained model.

    The model learns all that length says of the ratings, and drifts with length besides.
    """
    random, claims, keeps = np.random.default_rng(0), 0, 0
    for _ in range(runs):
        lengths = random.lognormal(3.7, 0.6, shape).astype(int) + 1
        ratings = RATERS[rater](lengths, random)
        expected = RATERS[rater](np.repeat(lengths[..., None], 32, -1), random).mean(-1)
        learned = expected / (expected.std() + 0.2) + random.normal() * lengths / 40
        luck = random.normal(size=(VALIDATIONS, *shape)).cumsum(0) * np.sqrt(lengths / 160)
        checkpoints = learned + signal * ratings + luck
        pairs = rated(ratings, lengths)
        claims += pairs.agreement(placed(checkpoints[-1])).low > CHANCE
        keeps += kept(pairs, checkpoints) > 0
    return claims / runs, keeps / runs


@pytest.mark.parametrize(
    ("rater", "shape"),
    [
        ("shuffled thumbs", (25, 1)),
        ("shuffled thumbs", (25, 2)),
        ("shuffled, mostly up", (25, 1)),
        ("shuffled stars", (25, 1)),
        ("mostly the short ones", (25, 1)),
    ],
)
def test_ratings_that_say_nothing_beyond_length_rarely_pass(rater, shape):
    claims, keeps = share_of_runs(rater, shape)
    assert claims <= 0.05
    assert keeps >= 0.95


@pytest.mark.parametrize("rater", ["the long ones", "by length", "the middling ones"])
@pytest.mark.parametrize("shape", [(25, 1), (25, 2)])
def test_ratings_that_length_decides_never_pass(rater, shape):
    assert share_of_runs(rater, shape, runs=20) == (0, 1)


def test_many_ratings_do_not_bring_length_back():
    assert share_of_runs("mostly the short ones", (256, 1), runs=40)[0] <= 0.05


def test_a_clear_preference_is_found_in_25_ratings():
    assert min(share_of_runs("shuffled thumbs", (25, 1), signal=5, runs=60)) >= 0.95


def test_pairs_of_equal_length_get_wilsons_interval():
    pairs = rated([[1, 0]] * 10, [[5, 5]] * 10)
    found = pairs.agreement(placed([[1, 0]] * 8 + [[0, 1]] * 2))
    assert astuple(found) == approx(astuple(wilson(0.8, 10)))


def test_answers_to_different_prompts_are_compared():
    pairs = rated([0, 0, 0, 1, 1, 1], [5] * 6)
    # 2.5 is above two of the three bad answers. By chance, the share's variance is 7 / 108.
    found = pairs.agreement(placed([1, 2, 3, 2.5, 4, 5]))
    assert astuple(found) == approx(astuple(wilson(8 / 9, 0.25 * 108 / 7)))


def test_length_alone_scores_chance_where_the_longer_answer_mostly_wins():
    lengths = [[9, 3]] * 16 + [[3, 9]] * 4
    pairs = rated([[1, 0]] * 20, lengths)
    assert pairs.longer_wins() == approx(0.8)
    assert pairs.agreement(placed(lengths)).mean == approx(CHANCE)


def test_ratings_that_length_explains_show_nothing():
    pairs = rated([[1, 0]] * 20, [[9, 3]] * 20)
    assert astuple(pairs.agreement(placed([[1, 0]] * 20))) == (CHANCE, 0, 1)
    assert pairs.ignoring_length().agreement(placed([[1, 0]] * 20)).low > CHANCE


def test_many_answers_to_few_prompts_prove_nothing():
    ratings = [list(range(20))] * 5
    assert rated(ratings, [[5] * 20] * 5).agreement(placed(ratings)).low <= CHANCE


def test_rows_that_compare_are_read_in_their_order():
    answers = [Completion(text, ranking=n // 2) for n, text in enumerate("abcd")]
    pairs = RatedPairs([Example("p", answers)], [[1] * 4])
    assert pairs.agreement(placed([[1, 0, 9, 8]])).mean == 1


def test_the_later_checkpoint_is_kept_unless_it_is_clearly_worse():
    ratings = np.array([[1, 0]] * 40)
    pairs = rated(ratings, np.ones_like(ratings))

    def wrong_on(count):
        return np.concatenate([1 - ratings[:count], ratings[count:]])

    assert kept(pairs, [ratings, ratings, wrong_on(1)]) == 3
    assert kept(pairs, [ratings, wrong_on(2), wrong_on(4), wrong_on(6)]) == 2
    assert kept(pairs, [wrong_on(17), wrong_on(22)]) == 2
    assert kept(pairs, [wrong_on(30), wrong_on(32)]) == 0
