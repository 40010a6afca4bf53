"""The clipped losses of PPO (Schulman et al., 2017), GRPO and RLOO.

Tensors are [answers, tokens] unless marked. "Old" is as it was when the answers were sampled.
"""

import torch
from torch import Tensor

from upweight.losses.kl import grpo_kl
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.records import Loss, Mean


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: float | None
) -> Loss:
    """max(-A·q, -A·clamp(q, 1 ± clip)) with q = π/π_old, summed over tokens."""
    log_ratios = masked(logprobs, mask) - masked(old_logprobs.detach(), mask)
    advantages = masked(advantages.detach(), mask)
    ratios = bounded_exp(log_ratios)
    free = -advantages * ratios
    held = free if clip is None else -advantages * ratios.clamp(1 - clip, 1 + clip)
    clipped = held > free
    losses = torch.where(clipped, held, free)
    figures = {
        "loss/policy": Mean.of(losses, mask),
        "ratio": Mean.of(ratios, mask),
        "clipped_share": Mean.of(clipped, mask),
        "approx_kl": Mean.of(grpo_kl(old_logprobs, logprobs, mask), mask),
    }
    return Loss(losses.sum(), figures)


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, clip: float | None
) -> Loss:
    """½·max((V - G)², (clamp(V, V_old ± clip) - G)²), summed over tokens."""
    values = masked(values, mask)
    old_values, returns = masked(old_values.detach(), mask), masked(returns.detach(), mask)
    bounded = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    free, held = (values - returns).square(), (bounded - returns).square()
    clipped = held > free
    losses = torch.where(clipped, held, free) / 2
    figures = {
        "loss/value": Mean.of(losses, mask),
        "value": Mean.of(values, mask),
        "value_clipped_share": Mean.of(clipped, mask),
    }
    return Loss(losses.sum(), figures)


def grpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,  # [answers]
    mask: Tensor,
    clip: float | None,
    reference_logprobs: Tensor | None = None,
    kl_weight: float = 0.0,
) -> Loss:
    """The clipped loss with an answer's advantage on each of its tokens, summed over tokens."""
    policy = clipped_policy_loss(logprobs, old_logprobs, advantages[:, None], mask, clip)
    if reference_logprobs is None:
        if kl_weight:
            raise ValueError("A KL weight needs the reference's log-probs.")
        return policy
    divergences = grpo_kl(logprobs, reference_logprobs, mask)
    penalties = kl_weight * divergences
    figures = {"kl": Mean.of(divergences.sum(-1)), "loss/kl": Mean.of(penalties, mask)}
    return Loss(policy.total + penalties.sum(), policy.figures | figures)


def rloo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,  # [answers]
    mask: Tensor,
    clip: float | None,
) -> Loss:
    """The clipped loss with each whole answer as one action, summed over answers."""
    new, old = (masked(tokens, mask).sum(-1) for tokens in (logprobs, old_logprobs))
    loss = clipped_policy_loss(new, old, advantages, mask.any(-1), clip)
    # Per token, as in the other methods, so that a target KL means one thing.
    moved = Mean.of(grpo_kl(old_logprobs, logprobs, mask), mask)
    return Loss(loss.total, loss.figures | {"approx_kl": moved})
