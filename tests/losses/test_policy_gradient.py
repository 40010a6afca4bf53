from dataclasses import replace
from math import inf, log, nan

import pytest
import torch
from batches import batch, gradient, loss_of
from pytest import approx

from upweight.errors import UserError
from upweight.losses.batch import Values
from upweight.losses.policy_gradient import clipped_value_loss, sampling_metrics

MASK = torch.tensor([[True, True, True], [True, True, False]])
OLD = torch.tensor([[-2.0, -2.0, -2.0], [-2.0, -2.0, inf]])
RATIOS = [1.5, 0.5, 1.1, 1.5, 0.5]
ADVANTAGES = torch.tensor([2.0, -1.0])
PER_TOKEN = torch.tensor([[2.0, 2.0, 2.0], [-1.0, -1.0, nan]])


def moved(ratios=RATIOS):
    return (OLD + torch.tensor([*ratios, nan]).log().view(2, 3)).requires_grad_()


def run(name, logprobs, old=OLD, advantages=ADVANTAGES, reference=None, entropy=None, **settings):
    fields = {"old_logprobs": old, "reference_logprobs": reference, "entropy": entropy}
    given = batch(logprobs, MASK, advantages, sampled_logprobs=old, max_tokens=4, **fields)
    loss = loss_of(name, given, **settings)
    return replace(loss, metrics=loss.metrics | sampling_metrics(given, on_policy=False))


def test_clipping_stops_only_moves_that_the_advantage_favours():
    logprobs = moved()
    loss = run("grpo", logprobs, OLD, PER_TOKEN, clip=0.2, kl_weight=0)
    assert loss.total.item() == approx(-2 * (1.2 + 0.5 + 1.1) + 1.5 + 0.8)
    assert gradient(loss, logprobs) == approx([0, -1, -2.2, 1.5, 0, 0])
    assert loss.metrics["clipped_share"].value == 2 / 5
    assert loss.metrics["ratio"].value == approx(5.1 / 5)
    assert loss.metrics["approx_kl"].total == approx(sum(q - 1 - log(q) for q in RATIOS), rel=1e-5)


def test_no_clip_means_the_plain_ratio():
    logprobs = moved()
    loss = run("grpo", logprobs, OLD, PER_TOKEN, clip="off", kl_weight=0)
    assert gradient(loss, logprobs) == approx([-3, -1, -2.2, 1.5, 0.5, 0])
    assert loss.metrics["clipped_share"].value == 0


def test_the_first_update_is_reinforce_even_with_the_same_tensor_as_old():
    logprobs = moved()
    loss = run("grpo", logprobs, logprobs, PER_TOKEN, clip=0.2, kl_weight=0)
    assert gradient(loss, logprobs) == [-2, -2, -2, 1, 1, 0]
    assert (loss.metrics["ratio"].value, loss.metrics["approx_kl"].value) == (1, 0)


@pytest.mark.parametrize("name", ["grpo", "rloo", "dapo", "gspo", "cispo", "dr_grpo"])
@pytest.mark.parametrize("clip", [0.2, "off"])
@pytest.mark.parametrize("shift", [-500, 500])
def test_extreme_ratios_give_finite_gradients(name, clip, shift):
    logprobs = moved()
    loss = run(name, logprobs, OLD + shift, clip=clip, kl_weight=0)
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
    loss = clipped_value_loss(Values(values, OLD + 2, returns), MASK, clip)
    assert loss.total.item() == sum(squares) / 2
    assert gradient(loss, values) == slopes
    assert loss.metrics["value_clipped_share"].value == share


def test_grpo_adds_a_kl_term_per_token():
    logprobs = moved([1] * 5)
    loss = run("grpo", logprobs, reference=OLD + log(2), kl_weight=0.1)
    assert loss.total.item() == approx(-3 * 2 + 2 * 1 + 0.1 * 5 * (1 - log(2)))
    assert gradient(loss, logprobs) == approx([-2.1, -2.1, -2.1, 0.9, 0.9, 0])
    assert loss.metrics["kl"].value == approx(5 * (1 - log(2)) / 2, rel=1e-5)
    with pytest.raises(UserError, match="reference"):
        run("grpo", logprobs, kl_weight=0.1)


def test_rloo_clips_one_ratio_per_answer():
    logprobs = moved()  # The answers' ratios are 0.825 and 0.75.
    loss = run("rloo", logprobs, clip=0.2)
    assert loss.total.item() == approx(-2 * 0.825 + 0.8, rel=1e-5)
    assert gradient(loss, logprobs) == approx([-1.65, -1.65, -1.65, 0, 0, 0], rel=1e-5)
    assert loss.metrics["clipped_share"].value == 1 / 2
    assert loss.metrics["approx_kl"].count == 5


def test_dapo_lets_a_ratio_rise_further_than_it_may_fall():
    logprobs = moved([1.5, 1.25, 1.1, 0.75, 0.85])
    loss = run("dapo", logprobs)
    assert loss.total.item() == approx(-2 * (1.28 + 1.25 + 1.1) + 0.8 + 0.85)
    assert gradient(loss, logprobs) == approx([0, -2.5, -2.2, 0, 0.85, 0])
    assert loss.per == "token"


def test_gspo_clips_the_geometric_mean_of_an_answers_ratios():
    logprobs = moved([2, 0.5, 1.1**3, 0.5, 0.5])  # The means are 1.1 and 0.5.
    loss = run("gspo", logprobs, clip=0.2, clip_high=0.3)
    assert loss.total.item() == approx(-2 * 1.1 + 0.8)
    assert gradient(loss, logprobs) == approx([-2.2 / 3] * 3 + [0] * 3)
    assert loss.per == "example"
    assert run("gspo", logprobs).total.item() == approx(-2 * 1.0004 + 0.9997)


def test_cispo_bounds_the_weight_and_keeps_every_gradient():
    logprobs = moved([8, 0.01, 1, 8, 2])
    loss = run("cispo", logprobs)
    slopes = [-2 * 5, -2 * 0.01, -2, 5, 2]
    assert gradient(loss, logprobs) == approx([*slopes, 0], rel=1e-5)
    assert loss.total.item() == approx(torch.tensor(slopes).dot(logprobs[MASK]).item(), rel=1e-5)
    assert loss.metrics["clipped_share"].value == 2 / 5


def test_dr_grpo_divides_by_the_length_limit_whatever_the_lengths():
    logprobs = moved([1] * 5)
    loss = run("dr_grpo", logprobs)
    assert (loss.total.item(), loss.per) == (approx((-3 * 2 + 2) / 4), "example")
    assert gradient(loss, logprobs) == approx([-0.5, -0.5, -0.5, 0.25, 0.25, 0])


@pytest.mark.parametrize(
    ("name", "slopes"), [("grpo", [-0.6] * 5), ("gspo", [-0.2] * 3 + [-0.3] * 2)]
)
def test_the_entropy_bonus_is_averaged_as_the_loss_is(name, slopes):
    entropy = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, nan]], requires_grad=True)
    loss = run(name, moved(), entropy=entropy, entropy_weight=0.6, kl_weight=0)
    assert gradient(loss, entropy) == approx([*slopes, 0])
    assert loss.metrics["loss/entropy"].value == approx(-0.6 * 3)
