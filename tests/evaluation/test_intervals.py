import math
from dataclasses import astuple

import numpy as np
import pytest
from pytest import approx

from upweight.evaluation.breakdown import break_down
from upweight.evaluation.intervals import mean_interval, paired_gain
from upweight.evaluation.records import Output
from upweight.evaluation.verdict import outcome_of


def scored(rewards):
    """One row of rewards per prompt."""
    return [Output(f"p{i}", "", float(r)) for i, row in enumerate(rewards) for r in np.ravel(row)]


def share_of_claimed_gains(prompts, samples, kind, shift=0.0, trials=400):
    random = np.random.default_rng(0)

    def answers(difficulty):
        # A model has its own luck on each prompt, which all its samples there share.
        logits = difficulty + random.normal(size=(prompts, 1))
        logits = logits + random.normal(size=(prompts, samples))
        return logits > 0 if kind == "binary" else 1 / (1 + np.exp(-3 * logits))

    claims = 0
    for _ in range(trials):
        difficulty = random.normal(size=(prompts, 1))
        gain = paired_gain(scored(answers(difficulty)), scored(answers(difficulty + shift)))
        claims += outcome_of(gain) == "gain"
    return claims / trials


@pytest.mark.parametrize("kind", ["binary", "classifier"])
@pytest.mark.parametrize(("prompts", "samples"), [(2, 1), (3, 8), (6, 1), (8, 8), (40, 1)])
def test_without_a_difference_a_gain_is_rarely_claimed(prompts, samples, kind):
    assert share_of_claimed_gains(prompts, samples, kind) <= 0.05


def test_a_real_difference_is_found():
    assert share_of_claimed_gains(40, 2, "classifier", shift=1.2, trials=50) > 0.9


def test_a_skewed_sample_gets_the_bootstraps_longer_tail():
    # A resample holds the outlier Binomial(100, 0.01) times: up to 3 in 98%, and up to 2 in 92%.
    found = mean_interval([0] * 99 + [100])
    assert astuple(found) == approx((1, 1 - 1.9842, 3), abs=1e-3)  # t with 99 degrees of freedom


def test_the_same_values_give_the_same_interval():
    values = np.random.default_rng(0).lognormal(0, 2, size=50)
    assert mean_interval(values) == mean_interval(values)


def test_a_small_sample_gets_students_interval():
    margin = 4.3027 / math.sqrt(3)  # t with two degrees of freedom; the standard deviation is 1
    assert astuple(mean_interval([1, 2, 3])) == approx((2, 2 - margin, 2 + margin), abs=1e-3)


def test_a_clean_sweep_is_not_certainty():
    assert astuple(mean_interval([1, 1, 1])) == approx((1, 3 / (3 + 1.96**2), 1), abs=1e-4)


def test_pairing_is_by_prompt_and_removes_its_difficulty():
    before = [*scored(range(10)), Output("only before", "", 99.0), Output("failed", "", 5.0)]
    after = [*scored(np.arange(10) + 0.25)[::-1], Output("failed", "", None)]
    assert astuple(paired_gain(before, after)) == approx((0.25, 0.25 * 10 / 13.8415, 0.25), 1e-4)


def test_copies_of_an_answer_add_no_confidence():
    before, after = scored([0] * 8), scored([0.5, -0.25, 1, 0, 0.75, -0.5, 0.25, 0])
    assert paired_gain(before * 16, after * 16) == paired_gain(before, after)


def test_very_few_prompts_prove_nothing():
    assert paired_gain(scored([0]), scored([1])) is None
    assert mean_interval([0.3]) is None
    assert paired_gain(scored([0] * 5), scored([1] * 5)).low == 0
    assert paired_gain(scored([0] * 6), scored([1] * 6)).low > 0
    assert paired_gain(scored([0] * 16), scored([1] * 4 + [0] * 12)).low <= 0


@pytest.mark.parametrize("size", [1, -2, 0.3])
def test_sixteen_of_sixteen_leaves_room_for_prompts_that_fail(size):
    ends = sorted([size, size * 16 / (16 + 1.96**2)])
    jittered = scored(size + 1e-7 * np.arange(16))
    for found in (mean_interval([size] * 16), paired_gain(scored([0] * 16), jittered)):
        assert [found.low, found.high] == approx(ends, abs=1e-4)


def test_spellings_of_one_prompt_are_one_observation():
    before, after = ([Output("q" + " " * n, "", r) for n in range(16)] for r in (0.0, 1.0))
    assert paired_gain(before, after) is None


@pytest.mark.parametrize(("rewards", "span"), [([0] * 6, 1), ([0.2, 0.9] * 3, 1), ([1, 5] * 3, 5)])
def test_an_unchanged_reward_leaves_room_for_prompts_that_change(rewards, span):
    room = span * 1.96**2 / (6 + 1.96**2)
    assert astuple(paired_gain(scored(rewards), scored(rewards))) == approx((0, -room, room), 1e-4)


@pytest.mark.parametrize(("top", "bounds"), [(1, None), (5, None), (3, (0, 3))])
@pytest.mark.parametrize("shares", [(1, 0.9, 0.1), (0.7, 0.7), (1, 1)])
def test_a_categorys_intervals_are_wide_and_within_the_range(shares, top, bounds):
    def outputs(shares):
        own = [Output(f"p{i}", "", top * s, categories={"c": ["a"]}) for i, s in enumerate(shares)]
        return [*own, Output("other", "", top, categories={"c": []})]

    [found] = break_down(outputs([0] * len(shares)), outputs(shares), bounds=bounds)
    assert 0 <= found.interval.low < found.interval.high - top / 2 <= top / 2
    assert -top <= found.gain.low < found.gain.high <= top
