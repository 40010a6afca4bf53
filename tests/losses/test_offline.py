from math import log

import pytest
import torch
from pytest import approx

from upweight.losses.kl import exact_kl, token_kl
from upweight.losses.offline import OBJECTIVES, offline_loss
from upweight.settings.families import weight_of

MASK = torch.tensor([[True, True], [True, False]])
POLICY = [0.5, 0.05, 0.2]
# Ratios to it: 2, 0.625 and 0.25 per token; 1.25 and 0.25 per answer.
REFERENCE = [0.25, 0.08, 0.8]
WEIGHTS = torch.tensor([0.5, 2.0])


def padded(probabilities):
    return torch.tensor([*probabilities, torch.nan]).log().view(2, 2).requires_grad_()


def run(name, weights=WEIGHTS, reference=REFERENCE, clip=0.5, estimator=None):
    """The loss, and its gradient by each token's negative log-prob."""
    logprobs, reference = padded(POLICY), padded(reference)
    kl = (0.2, token_kl(estimator, logprobs, reference, MASK)) if estimator else (0.0, None)
    loss = offline_loss(OBJECTIVES[name], logprobs, MASK, weights, reference, clip, *kl)
    loss.total.backward()
    assert reference.grad is None
    assert logprobs.grad[1, 1] == 0
    return loss, (-logprobs.grad[MASK]).tolist()


@pytest.mark.parametrize(
    ("name", "clip", "token_weights"),
    [
        ("nll", 0.5, [1, 1, 1]),
        ("wbc", 0.5, [0.5, 0.5, 2]),
        ("r_gold", 0.5, [0.5 * 0.5, 0.5 * 0.1, 2 * 0.2]),
        ("r_lol", 0.5, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.5]),
        ("a_lol", 0.5, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.5]),
        ("a_lol", None, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.25]),
        ("a_lol_ref_free", 0.5, [0.5, 0.5, 2]),
        ("a_lol_seq", 0.5, [0.5 * 1.5, 0.5 * 0.625, 2 * 0.5]),
        ("a_lol_seq", None, [0.5 * 2, 0.5 * 0.625, 2 * 0.25]),
        ("a_lol_kl", 0.5, [0.5, 0.5, 2]),
    ],
)
def test_value_and_gradient(name, clip, token_weights):
    loss, gradient = run(name, clip=clip)
    expected = -sum(weight * log(p) for weight, p in zip(token_weights, POLICY, strict=True))
    assert loss.total.item() == approx(expected, rel=1e-5)
    assert gradient == approx(token_weights, rel=1e-5)


D = [log(2), log(0.625), log(0.25)]


@pytest.mark.parametrize("name", ["a_lol_kl", "r_lol"])
@pytest.mark.parametrize(
    ("estimator", "penalty", "slopes"),
    [
        ("kl", sum(D), [1, 1, 1]),  # As published: the reference drops out of the gradient.
        ("abs", sum(map(abs, D)), [1, -1, -1]),
        ("mse", sum(d * d / 2 for d in D), D),
    ],
)
def test_a_kl_penalty_replaces_the_importance_weight(name, estimator, penalty, slopes):
    loss, gradient = run(name, estimator=estimator)
    weighted = -0.5 * log(0.5 * 0.05) - 2 * log(0.2)
    assert loss.total.item() == approx(weighted + 0.2 * penalty, rel=1e-5)
    assert loss.figures["loss/policy"].value == approx(weighted / 2, rel=1e-5)
    assert loss.figures["loss/kl"].value == approx(0.2 * penalty / 2, rel=1e-5)
    expected = [weight - 0.2 * slope for weight, slope in zip([0.5, 0.5, 2], slopes, strict=True)]
    assert gradient == approx(expected, rel=1e-5)


def test_the_exact_penalty_needs_no_cached_reference_and_ignores_padding():
    policy = torch.tensor([[[0.5, 0.5], [torch.nan, torch.nan]]]).log().requires_grad_()
    divergences = exact_kl(policy, torch.tensor([0.25, 0.75]).log())
    objective, no_advantage = OBJECTIVES["a_lol_kl"], torch.zeros(1)
    loss = offline_loss(
        objective, policy[..., 0], MASK[1:], no_advantage, None, 0.9, 2, divergences
    )
    loss.total.backward()
    assert loss.total.item() == approx(log(4 / 3))
    assert policy.grad.flatten().tolist() == approx([1 + log(2), 1 + log(2 / 3), 0, 0])


def test_figures():
    figures = run("a_lol_seq")[0].figures
    assert figures["nll"].value == approx(-log(0.5 * 0.05 * 0.2) / 3)
    assert figures["importance_weight"].value == approx((1.5 + 0.625 + 0.5) / 3)
    assert figures["clipped_share"].value == approx(2 / 3)


@pytest.mark.parametrize("name", ["r_lol", "a_lol", "a_lol_seq"])
def test_the_first_gradient_with_unit_weights_is_the_supervised_one(name):
    assert run(name, weights=torch.ones(2), reference=POLICY)[1] == [1, 1, 1]


def test_a_negative_advantage_pushes_nothing_down():
    assert run("a_lol_ref_free", weights=torch.tensor([-1.0, 2.0]))[1] == [0, 0, 2]


@pytest.mark.parametrize("shift", [-100.0, 100.0])
def test_unclipped_weights_stay_finite_on_long_half_precision_answers(shift):
    logprobs = torch.full((1, 3001), -101.0, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(1, 3001, dtype=torch.bool)
    loss = offline_loss(OBJECTIVES["a_lol"], logprobs, mask, torch.ones(1), logprobs + shift)
    loss.total.backward()
    assert loss.total.isfinite()
    assert logprobs.grad.float().norm().isfinite()
    assert loss.figures["nll"].total == 101 * 3001


def test_micro_batches_add_up():
    whole = run("a_lol")[0]
    tensors = padded(POLICY), MASK, WEIGHTS, padded(REFERENCE)
    first, second = (
        offline_loss(OBJECTIVES["a_lol"], *(tensor[row : row + 1] for tensor in tensors), 0.5)
        for row in range(2)
    )
    assert (first.total + second.total).item() == approx(whole.total.item())
    for name, figure in whole.figures.items():
        assert (first.figures[name] + second.figures[name]).value == approx(figure.value)


def test_what_each_objective_needs():
    by_reward = {name for name in OBJECTIVES if weight_of(name) == "reward"}
    by_ratio = {name for name, objective in OBJECTIVES.items() if objective.ratio}
    assert by_reward == {"wbc", "r_gold", "r_lol"}
    assert all(o.weighted == (weight_of(name) != "one") for name, o in OBJECTIVES.items())
    assert by_ratio == {"r_lol", "a_lol", "a_lol_seq"}
    with pytest.raises(ValueError, match="reference"):
        offline_loss(OBJECTIVES["a_lol"], padded(POLICY), MASK, WEIGHTS)
    with pytest.raises(ValueError, match="KL of each token"):
        offline_loss(OBJECTIVES["a_lol_kl"], padded(POLICY), MASK, WEIGHTS, kl_weight=0.2)
