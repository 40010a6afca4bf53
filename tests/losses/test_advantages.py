from math import nan, sqrt

import pytest
import torch
from pytest import approx

from upweight.errors import UserError
from upweight.losses.advantages import gae, group_advantages, whiten

MASK = torch.tensor([[True, True, True], [True, False, False]])
REWARDS = torch.tensor([[0.5, 0.0, 1.0], [0.25, 9.0, nan]])
VALUES = torch.tensor([[0.25, 0.5, 0.75], [1.0, 9.0, nan]], requires_grad=True)


def grpo_advantages(rewards):
    return group_advantages([rewards], "group")[0]


def rloo_advantages(rewards):
    return group_advantages([rewards], "none", leave_one_out=True)[0]


def test_gae_passes_over_tokens_outside_the_loss_mask():
    mask = torch.tensor([[True, False, False, True, False, True, False]])
    rewards, values = (
        torch.full((1, 7), nan).masked_scatter(mask, it[0]) for it in (REWARDS, VALUES)
    )
    advantages, returns = gae(rewards, values, mask, gamma=0.5, lam=0.25)
    assert advantages.tolist() == [[0.5 - 0.09375 / 8, 0, 0, -0.09375, 0, 0.25, 0]]
    assert returns.tolist() == [[0.75 - 0.09375 / 8, 0, 0, 0.40625, 0, 1, 0]]


@pytest.mark.parametrize(
    ("scale", "deviations"),
    [("group", [sqrt(2), sqrt(8)]), ("batch", [sqrt(35 / 3)] * 2), ("none", [1 - 1e-4] * 2)],
)
def test_rewards_are_scaled_by_their_group_by_the_rollout_or_not(scale, deviations):
    first, second = group_advantages([torch.tensor([0.0, 2.0]), torch.tensor([4.0, 8.0])], scale)
    assert first.tolist() == approx([r / (deviations[0] + 1e-4) for r in (-1, 1)])
    assert second.tolist() == approx([r / (deviations[1] + 1e-4) for r in (-2, 2)])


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
