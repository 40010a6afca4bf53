from math import inf, log

import torch
from pytest import approx

from upweight.losses.kl import exact_kl, grpo_kl
from upweight.losses.numerics import masked


def test_exact_kl_pulls_towards_the_reference_past_banned_tokens():
    logits = torch.tensor([0.0, 0.0, -inf], requires_grad=True)
    divergence = exact_kl(logits.log_softmax(-1), torch.tensor([0.25, 0.75, 0.0]).log())
    divergence.backward()
    assert divergence.item() == approx(log(4 / 3) / 2)
    # p·(log p/q - KL)
    assert logits.grad.tolist() == approx([log(3) / 4, -log(3) / 4, 0])


def test_exact_kl_is_zero_at_the_reference_and_finite_where_only_it_bans_a_token():
    policy = torch.tensor([[0.5, 0.5], [0.5, 0.5]]).log()
    same, banned = exact_kl(policy, torch.tensor([[0.5, 0.5], [1.0, 0.0]]).log())
    assert same == 0
    assert 100 < banned < inf


def test_grpo_kl_value_and_gradient():
    logprobs = torch.tensor([[0.25, 0.5, torch.nan]]).log().requires_grad_()
    reference = torch.tensor([[0.5, 0.25, 0.0]]).log()
    divergences = grpo_kl(masked(logprobs - reference, torch.tensor([[True, True, False]])))
    divergences.sum().backward()
    assert divergences[0].tolist() == approx([1 - log(2), log(2) - 0.5, 0])
    assert logprobs.grad[0].tolist() == approx([1 - 2, 1 - 0.5, 0])


def test_grpo_kl_still_pulls_back_from_extreme_ratios():
    logprobs = torch.tensor([[-500.0, 0.0]], requires_grad=True)
    grpo_kl(logprobs - logprobs.detach().flip(-1)).sum().backward()
    assert -inf < logprobs.grad[0, 0] < 0
    assert logprobs.grad[0, 1] == 1
