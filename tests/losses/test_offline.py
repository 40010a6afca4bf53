from math import log

import pytest
import torch
from batches import batch, loss_of
from pytest import approx

from upweight.errors import UserError
from upweight.losses.kl import exact_kl
from upweight.methods.registry import registered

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
    kl = {"kl_weight": 0.2, "kl_estimator": estimator} if estimator else {"kl_weight": 0}
    weights = None if registered()[name].source.weight == "one" else weights
    given = batch(logprobs, MASK, weights, reference_logprobs=reference)
    clipped = {"clip": clip or "off"} if "clip" in registered()[name].takes() else {}
    loss = loss_of(name, given, **clipped, **kl)
    loss.total.backward()
    assert reference.grad is None
    assert logprobs.grad[1, 1] == 0
    return loss, (-logprobs.grad[MASK]).tolist()


@pytest.mark.parametrize(
    ("name", "clip", "token_weights"),
    [
        ("nll", None, [1, 1, 1]),
        ("wbc", None, [0.5, 0.5, 2]),
        ("r_gold", None, [0.5 * 0.5, 0.5 * 0.1, 2 * 0.2]),
        ("r_lol", 0.5, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.5]),
        ("a_lol", 0.5, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.5]),
        ("a_lol", None, [0.5 * 1.25, 0.5 * 1.25, 2 * 0.25]),
        ("a_lol_ref_free", None, [0.5, 0.5, 2]),
        ("a_lol_seq", 0.5, [0.5 * 1.5, 0.5 * 0.625, 2 * 0.5]),
        ("a_lol_seq", None, [0.5 * 2, 0.5 * 0.625, 2 * 0.25]),
        ("a_lol_kl", None, [0.5, 0.5, 2]),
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
    assert loss.metrics["loss/policy"].value == approx(weighted / 2, rel=1e-5)
    assert loss.metrics["loss/kl"].value == approx(0.2 * penalty / 2, rel=1e-5)
    expected = [weight - 0.2 * slope for weight, slope in zip([0.5, 0.5, 2], slopes, strict=True)]
    assert gradient == approx(expected, rel=1e-5)


def test_the_exact_penalty_needs_no_cached_reference_and_ignores_padding():
    policy = torch.tensor([[[0.5, 0.5], [torch.nan, torch.nan]]]).log().requires_grad_()
    divergences = exact_kl(policy, torch.tensor([0.25, 0.75]).log())
    given = batch(policy[..., 0], MASK[1:], torch.zeros(1), kl=divergences)
    loss = loss_of("a_lol_kl", given, kl_weight=2)
    loss.total.backward()
    assert loss.total.item() == approx(log(4 / 3))
    assert policy.grad.flatten().tolist() == approx([1 + log(2), 1 + log(2 / 3), 0, 0])


def test_metrics():
    metrics = run("a_lol_seq")[0].metrics
    assert metrics["nll"].value == approx(-log(0.5 * 0.05 * 0.2) / 3)
    assert metrics["importance_weight"].value == approx((1.5 + 0.625 + 0.5) / 3)
    assert metrics["clipped_share"].value == approx(2 / 3)


@pytest.mark.parametrize("name", ["r_lol", "a_lol", "a_lol_seq"])
def test_the_first_gradient_with_unit_weights_is_the_supervised_one(name):
    assert run(name, weights=torch.ones(2), reference=POLICY)[1] == [1, 1, 1]


def test_a_negative_advantage_pushes_nothing_down():
    assert run("a_lol_ref_free", weights=torch.tensor([-1.0, 2.0]))[1] == [0, 0, 2]


@pytest.mark.parametrize("shift", [-100.0, 100.0])
def test_unclipped_weights_stay_finite_on_long_half_precision_answers(shift):
    logprobs = torch.full((1, 3001), -101.0, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(1, 3001, dtype=torch.bool)
    loss = loss_of("a_lol", batch(logprobs, mask, reference_logprobs=logprobs + shift), clip="off")
    loss.total.backward()
    assert loss.total.isfinite()
    assert logprobs.grad.float().norm().isfinite()
    assert loss.metrics["nll"].total == 101 * 3001


def test_micro_batches_add_up():
    whole = run("a_lol")[0]
    rows = zip(
        *(each.split(1) for each in (padded(POLICY), MASK, WEIGHTS, padded(REFERENCE))), strict=True
    )
    first, second = (
        loss_of("a_lol", batch(*row, reference_logprobs=reference), clip=0.5)
        for *row, reference in rows
    )
    assert (first.total + second.total).item() == approx(whole.total.item())
    for name, metric in whole.metrics.items():
        assert (first.metrics[name] + second.metrics[name]).value == approx(metric.value)


def test_what_each_objective_needs():
    weights = {name: getattr(one.source, "weight", None) for name, one in registered().items()}
    assert {name for name in weights if weights[name] == "reward"} == {"wbc", "r_gold", "r_lol"}
    for name in ("r_lol", "a_lol", "a_lol_seq"):
        assert registered()[name].source.reference
        with pytest.raises(UserError, match="reference"):
            loss_of(name, batch(padded(POLICY), MASK, WEIGHTS))
