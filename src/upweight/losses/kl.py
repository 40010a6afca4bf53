"""Measures of how far the policy is from the reference, one value per token."""

from collections.abc import Callable

from torch import Tensor

from upweight.losses.numerics import bounded_exp, masked

_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda log_ratio: log_ratio,
    "abs": lambda log_ratio: log_ratio.abs(),
    "mse": lambda log_ratio: log_ratio.square() / 2,
}
_IMPOSSIBLE = -1e4  # Stands in for log 0, whose product with 0 is NaN.


def token_kl(estimator: str, logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """d, |d| or d²/2, with d = log π - log π_ref: [answers, tokens], zero at padding.

    On logged answers the gradient of d does not involve the reference, so "kl" does not anchor
    the policy. It is here because A-LoL was published with it.
    """
    log_ratio = masked(logprobs, mask) - masked(reference_logprobs.detach(), mask)
    return _ESTIMATORS[estimator](log_ratio)


def exact_kl(log_softmax: Tensor, reference_log_softmax: Tensor) -> Tensor:
    """KL(π ‖ π_ref) over the last axis, which is the vocabulary. Banned tokens may be -inf."""
    policy = log_softmax.float().clamp(min=_IMPOSSIBLE)
    reference = reference_log_softmax.detach().float().clamp(min=_IMPOSSIBLE)
    return (policy.exp() * (policy - reference)).sum(-1)


def exact_entropy(log_softmax: Tensor) -> Tensor:
    """Over the last axis, which is the vocabulary. Banned tokens may be -inf."""
    policy = log_softmax.float().clamp(min=_IMPOSSIBLE)
    return -(policy.exp() * policy).sum(-1)


def grpo_kl(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """e^u - u - 1, with u = log π_ref - log π: unbiased on the policy's own samples."""
    log_ratio = masked(reference_logprobs.detach(), mask) - masked(logprobs, mask)
    return bounded_exp(log_ratio) - log_ratio - 1
