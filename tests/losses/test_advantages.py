from math import nan, sqrt

import pytest
import torch
from pytest import approx

from upweight.errors import UserError
from upweight.losses.advantages import gae, grpo_advantages, rloo_advantages, whiten

MASK = torch.tensor([[True, True, True], [True, False, False]])
REWARDS = torch.tensor([[0.5, 0.0, 1.0], [0.25, 9.0, nan]])
VALUES = torch.tensor([[0.25, 0.5, 0.75], [1.0, 9.0, nan]], requires_grad=True)


def test_gae_stops_at_each_answers_last_token():
    advantages, returns = gae(REWARDS, VALUES, MASK, gamma=0.5, lam=0.25)
    # The first answer's TD errors are 0.5, -0.125 and 0.25, and gamma·lam is 1/8.
    assert advantages.tolist() == [[0.5 - 0.09375 / 8, -0.09375, 0.25], [-0.75, 0, 0]]
    assert returns.tolist() == [[0.75 - 0.09375 / 8, 0.40625, 1], [0.25, 0, 0]]
    assert not advantages.requires_grad and not returns.requires_grad


def test_the_undiscounted_first_return_is_the_total_reward():
    assert gae(REWARDS, VALUES, MASK, gamma=1, lam=1)[1][:, 0].tolist() == [1.5, 0.25]


def test_whitening_sees_only_real_tokens():
    values = torch.tensor([[1.0, 1.0, 1.0], [5.0, 0.0, nan]])  # Mean 2, deviation 2.
    assert whiten(values, MASK).flatten().tolist() == approx([-0.5, -0.5, -0.5, 1.5, 0, 0])
    assert values[0, 0] == 1


def test_whitening_keeps_a_single_value_and_makes_nothing_of_equal_ones():
    assert whiten(REWARDS[1:], MASK[1:]).tolist() == [[0.25, 0, 0]]
    assert not whiten(torch.full((2, 3), 0.2), MASK).any()


def test_group_advantages():
    rewards = torch.tensor([0.0, 0.5, 2.5])  # Mean 1, sample variance 1.75.
    expected = [centred / (sqrt(1.75) + 1e-4) for centred in (-1, -0.5, 1.5)]
    assert grpo_advantages(rewards).tolist() == approx(expected)
    assert rloo_advantages(rewards).tolist() == approx([0 - 1.5, 0.5 - 1.25, 2.5 - 0.25])


@pytest.mark.parametrize("advantages", [grpo_advantages, rloo_advantages])
def test_identical_rewards_have_exactly_no_advantage(advantages):
    for size in range(2, 17):
        for reward in (0.2, 0.7, 1234.567):
            assert not advantages(torch.full((size,), reward)).any()


@pytest.mark.parametrize("advantages", [grpo_advantages, rloo_advantages])
def test_a_group_of_one_is_refused(advantages):
    with pytest.raises(UserError, match="--samples"):
        advantages(torch.ones(1))
