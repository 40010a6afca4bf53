from math import inf, log, nan

import pytest
import torch
from pytest import approx

from upweight.losses.policy_gradient import (
    clipped_policy_loss,
    clipped_value_loss,
    grpo_loss,
    rloo_loss,
)

MASK = torch.tensor([[True, True, True], [True, True, False]])
OLD = torch.tensor([[-2.0, -2.0, -2.0], [-2.0, -2.0, inf]])
RATIOS = [1.5, 0.5, 1.1, 1.5, 0.5]
ADVANTAGES = torch.tensor([2.0, -1.0])
PER_TOKEN = torch.tensor([[2.0, 2.0, 2.0], [-1.0, -1.0, nan]])


def moved(ratios=RATIOS):
    return (OLD + torch.tensor([*ratios, nan]).log().view(2, 3)).requires_grad_()


def gradient(loss, leaf):
    return torch.autograd.grad(loss.total, leaf)[0].flatten().tolist()


def test_clipping_stops_only_moves_that_the_advantage_favours():
    logprobs = moved()
    loss = clipped_policy_loss(logprobs, OLD, PER_TOKEN, MASK, clip=0.2)
    assert loss.total.item() == approx(-2 * (1.2 + 0.5 + 1.1) + 1.5 + 0.8)
    assert gradient(loss, logprobs) == approx([0, -1, -2.2, 1.5, 0, 0])
    assert loss.figures["clipped_share"].value == 2 / 5
    assert loss.figures["ratio"].value == approx(5.1 / 5)
    assert loss.figures["approx_kl"].total == approx(sum(q - 1 - log(q) for q in RATIOS), rel=1e-5)


def test_no_clip_means_the_plain_ratio():
    logprobs = moved()
    loss = clipped_policy_loss(logprobs, OLD, PER_TOKEN, MASK, clip=None)
    assert gradient(loss, logprobs) == approx([-3, -1, -2.2, 1.5, 0.5, 0])
    assert loss.figures["clipped_share"].value == 0


def test_the_first_update_is_reinforce_even_with_the_same_tensor_as_old():
    logprobs = moved()
    loss = clipped_policy_loss(logprobs, logprobs, PER_TOKEN, MASK, clip=0.2)
    assert gradient(loss, logprobs) == [-2, -2, -2, 1, 1, 0]
    assert (loss.figures["ratio"].value, loss.figures["approx_kl"].value) == (1, 0)


@pytest.mark.parametrize("loss_function", [grpo_loss, rloo_loss])
@pytest.mark.parametrize("clip", [0.2, None])
@pytest.mark.parametrize("shift", [-500, 500])
def test_extreme_ratios_give_finite_gradients(loss_function, clip, shift):
    logprobs = moved()
    loss = loss_function(logprobs, OLD + shift, ADVANTAGES, MASK, clip)
    assert loss.total.isfinite()
    assert torch.tensor(gradient(loss, logprobs)).norm().isfinite()


@pytest.mark.parametrize(
    ("clip", "squares", "slopes", "share"),
    [
        (0.5, [2.25, 4, 0.0625, 1, 1], [0, 2, 0.25, -1, 0, 0], 2 / 5),
        (None, [1, 4, 0.0625, 1, 0.25], [-1, 2, 0.25, -1, 0.5, 0], 0),
    ],
)
def test_value_loss(clip, squares, slopes, share):
    values = torch.tensor([[1, 1, 0.25], [-1, -1, nan]], requires_grad=True)
    returns = torch.tensor([[2, -1, 0], [0, -1.5, nan]])
    loss = clipped_value_loss(values, OLD + 2, returns, MASK, clip)
    assert loss.total.item() == sum(squares) / 2
    assert gradient(loss, values) == slopes
    assert loss.figures["value_clipped_share"].value == share


def test_grpo_adds_a_kl_term_per_token():
    logprobs = moved([1] * 5)
    loss = grpo_loss(logprobs, OLD, ADVANTAGES, MASK, 0.2, OLD + log(2), kl_weight=0.1)
    assert loss.total.item() == approx(-3 * 2 + 2 * 1 + 0.1 * 5 * (1 - log(2)))
    assert gradient(loss, logprobs) == approx([-2.1, -2.1, -2.1, 0.9, 0.9, 0])
    assert loss.figures["kl"].value == approx(5 * (1 - log(2)) / 2, rel=1e-5)
    with pytest.raises(ValueError, match="reference"):
        grpo_loss(logprobs, OLD, ADVANTAGES, MASK, 0.2, None, kl_weight=0.1)


def test_rloo_clips_one_ratio_per_answer():
    logprobs = moved()  # The answers' ratios are 0.825 and 0.75.
    loss = rloo_loss(logprobs, OLD, ADVANTAGES, MASK, clip=0.2)
    assert loss.total.item() == approx(-2 * 0.825 + 0.8, rel=1e-5)
    assert gradient(loss, logprobs) == approx([-1.65, -1.65, -1.65, 0, 0, 0], rel=1e-5)
    assert loss.figures["clipped_share"].value == 1 / 2
    assert loss.figures["approx_kl"].count == 5
