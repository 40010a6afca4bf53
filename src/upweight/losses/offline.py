"""The offline objectives of A-LoL (Baheti et al., 2024), which all have one form:

    loss = Σ_t weight_t · importance_t · -log π(y_t)  +  kl_weight · Σ_t KL_t

They differ in the weight and in the importance, neither of which carries a gradient. A token's
weight is its completion's or, where sentences were scored, its sentence's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from upweight.losses.batch import Batch
from upweight.losses.kl import ESTIMATORS
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.records import Loss, Mean
from upweight.settings.losses import ImportanceSettings, WeightedSettings

if TYPE_CHECKING:
    from torch import Tensor


def weighted_nll(
    batch: Batch, settings: WeightedSettings, importance: Tensor | None = None
) -> Loss:
    """The loss, summed over completions. Without an `importance`, it is 1."""
    logprobs = masked(batch.logprobs, batch.mask)
    importance = batch.mask.float() if importance is None else importance.detach()
    # A negative weight would reward pushing a completion down without limit.
    weights = masked(batch.advantages.detach(), batch.mask).clamp(min=0)
    losses = batch.sum(-masked(importance, batch.mask) * weights * logprobs)
    metrics = {
        "nll": Mean.of(-logprobs, batch.mask),
        "importance_weight": Mean.of(importance, batch.mask),
        "loss/policy": Mean.of(losses),
    }
    if settings.kl_weight:
        estimator = settings.kl_estimator
        by_token = batch.kl if estimator == "full" else ESTIMATORS[estimator](batch.log_ratios)
        assert by_token is not None
        kl = batch.sum(by_token)
        metrics |= {"kl": Mean.of(kl), "loss/kl": Mean.of(settings.kl_weight * kl)}
        losses = losses + settings.kl_weight * kl
    return Loss(losses.sum(), metrics)


def importance_weighted_nll(
    batch: Batch, settings: ImportanceSettings, per_token: bool = False
) -> Loss:
    """With π / π_ref as the importance, of the whole completion or of each token.

    Clipping bounds that weight and never zeroes a gradient. A KL penalty takes its place.
    """
    if settings.kl_weight:
        return weighted_nll(batch, settings)
    log_ratios = batch.log_ratios.detach()
    ratios = bounded_exp(log_ratios if per_token else log_ratios.sum(-1, keepdim=True))
    clipped = ratios.clamp(*settings.ratio_bounds)
    metrics = {"clipped_share": Mean.of(clipped != ratios, batch.mask)}
    return weighted_nll(batch, settings, clipped).with_metrics(metrics)
