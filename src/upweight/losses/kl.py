"""KL from the reference, and entropy, with one value for each token."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from upweight.losses.numerics import bounded_exp

if TYPE_CHECKING:
    from torch import Tensor

ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda log_ratio: log_ratio,
    "abs": lambda log_ratio: log_ratio.abs(),
    "mse": lambda log_ratio: log_ratio.square() / 2,
}
"""Of KL, from log π - log π_ref. On logged completions the gradient of "kl" does not involve the
reference, so it does not anchor the policy. It is here because A-LoL was published with it."""
_IMPOSSIBLE = -1e4  # Stands in for log 0, whose product with 0 is NaN.


def exact_kl(log_softmax: Tensor, reference_log_softmax: Tensor) -> Tensor:
    """KL(π ‖ π_ref) over the last axis, which is the vocabulary. Banned tokens may be -inf."""
    policy = log_softmax.float().clamp(min=_IMPOSSIBLE)
    reference = reference_log_softmax.detach().float().clamp(min=_IMPOSSIBLE)
    return (policy.exp() * (policy - reference)).sum(-1)


def exact_entropy(log_softmax: Tensor) -> Tensor:
    """Over the last axis, which is the vocabulary. Banned tokens may be -inf."""
    policy = log_softmax.float().clamp(min=_IMPOSSIBLE)
    return -(policy.exp() * policy).sum(-1)


def grpo_kl(log_ratios: Tensor) -> Tensor:
    """KL(p ‖ q) as e^-d + d - 1, with d = log p - log q: unbiased on samples from p."""
    return bounded_exp(-log_ratios) + log_ratios - 1
