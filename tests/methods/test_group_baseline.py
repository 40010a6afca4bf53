import numpy as np
import pytest
from pytest import approx

from upweight.sources.logs.group_baseline import GroupBaseline, Grouped


def grouped(*groups):
    return Grouped.of((prompt, reward) for prompt, some in enumerate(groups) for reward in some)


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (0.0, [0.5, 0.3, -0.4]),  # the overall mean
        (1.0, [0.2, -0.2, -0.4]),  # the sibling, or the mean for an answer without one
        (0.5, [0.35, 0.05, -0.4]),
    ],
)
def test_siblings_count_as_far_as_prompts_differ(share, expected):
    assert GroupBaseline(0.5, share).advantages(grouped([1.0, 0.8], [0.1])) == approx(expected)


@pytest.mark.parametrize("share", [0.0, 0.3, 0.9])
def test_the_share_due_to_prompts_is_found_from_groups_of_any_size(share):
    draws = np.random.default_rng(0)
    worths = draws.normal(size=3000) * share**0.5
    groups = [w + draws.normal(size=draws.integers(1, 6)) * (1 - share) ** 0.5 for w in worths]
    assert GroupBaseline.fit(grouped(*groups)).prompt_share == approx(share, abs=0.04)


@pytest.mark.parametrize("groups", [([0.1] * 3, [0.7] * 3), ([0.1] * 3, [0.1] * 4), ([0.3],)])
def test_rounding_never_passes_for_an_advantage(groups):
    answers = grouped(*groups)
    assert set(GroupBaseline.fit(answers).advantages(answers)) == {0}


def test_no_answers_have_no_advantages():
    assert GroupBaseline(0.5, 0.5).advantages(grouped()) == []
