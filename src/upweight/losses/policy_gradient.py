"""The terms that online methods are made of.

Tensors are [completions, tokens]. "Old" is as it was when the completions were sampled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from upweight.losses.batch import Batch, Values
from upweight.losses.kl import grpo_kl
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.records import Loss, Mean

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Loss])

_advantage_weighted: list[object] = []


def advantage_weighted(loss: Function) -> Function:
    """Marks a loss whose value and gradient are zero where advantages are, regularizers aside.

    A loss that wraps a marked one does not inherit the mark.
    """
    _advantage_weighted.append(loss)
    return loss


def is_advantage_weighted(loss: object) -> bool:
    return loss in _advantage_weighted


def token_clipped_loss(batch: Batch, bounds: tuple[float, float]) -> Loss:
    """PPO's clipped loss (Schulman et al., 2017), with each token as one action."""
    loss = _clipped(old_log_ratios(batch), batch.advantages, batch.mask, bounds)
    return Loss(loss.total, loss.metrics, per="token")


def sequence_clipped_loss(batch: Batch, log_ratios: Tensor, bounds: tuple[float, float]) -> Loss:
    """The same with each completion as one action, whose log π - log π_old is given."""
    return _clipped(log_ratios, batch.mean(batch.advantages), batch.mask.any(-1), bounds)


def old_log_ratios(batch: Batch) -> Tensor:
    """log π - log π_old."""
    return masked(batch.logprobs, batch.mask) - masked(batch.old_logprobs.detach(), batch.mask)


def clipped_value_loss(values: Values, mask: Tensor, clip: float | None) -> Loss:
    """½·max((V - G)², (clamp(V, V_old ± clip) - G)²), summed over tokens."""
    current = masked(values.current, mask)
    old, returns = masked(values.old.detach(), mask), masked(values.returns.detach(), mask)
    bounded = current if clip is None else current.clamp(old - clip, old + clip)
    unclipped, clipped = (current - returns).square(), (bounded - returns).square()
    is_clipped = clipped > unclipped
    losses = clipped.where(is_clipped, unclipped) / 2
    metrics = {
        "loss/value": Mean.of(losses, mask),
        "value": Mean.of(current, mask),
        "value_clipped_share": Mean.of(is_clipped, mask),
    }
    return Loss(losses.sum(), metrics, per="token")


def regularized(
    loss: Loss, batch: Batch, kl_weight: float | None = None, entropy_weight: float = 0.0
) -> Loss:
    """With a KL penalty and an entropy bonus, each a mean over tokens as `loss` is averaged."""
    reduce = batch.sum if loss.per == "token" else batch.mean
    if kl_weight:
        kl = grpo_kl(batch.log_ratios)
        metrics = {"kl": Mean.of(batch.sum(kl)), "loss/kl": Mean.of(kl_weight * kl, batch.mask)}
        loss += Loss(kl_weight * reduce(kl).sum(), metrics)
    if entropy_weight:
        assert batch.entropy is not None
        bonus = -entropy_weight * batch.entropy
        loss += Loss(reduce(bonus).sum(), {"loss/entropy": Mean.of(bonus, batch.mask)})
    return loss


def sampling_metrics(batch: Batch, on_policy: bool) -> dict[str, Mean]:
    """How far the policy is from the one that sampled, in nats a token."""
    if batch.sampled_logprobs is None:
        return {}
    metrics = {"approx_kl": Mean.of(grpo_kl(-old_log_ratios(batch).detach()), batch.mask)}
    if on_policy:
        metrics["sampling_gap"] = Mean.of(
            (batch.logprobs - batch.sampled_logprobs).abs(), batch.mask
        )
    return metrics


def _clipped(
    log_ratios: Tensor, advantages: Tensor, mask: Tensor, bounds: tuple[float, float]
) -> Loss:
    """max(-A·q, -A·clamp(q, bounds)) with q = π/π_old, summed."""
    advantages, ratios = masked(advantages.detach(), mask), bounded_exp(log_ratios)
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(*bounds)
    is_clipped = clipped > unclipped
    losses = clipped.where(is_clipped, unclipped)
    metrics = {
        "loss/policy": Mean.of(losses, mask),
        "ratio": Mean.of(ratios, mask),
        "clipped_share": Mean.of(is_clipped, mask),
    }
    return Loss(losses.sum(), metrics)
