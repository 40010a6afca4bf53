"""CISPO (MiniMax, 2025): clip the importance weight, so that every token keeps a gradient.

loss = -clamp(π / π_old) · A · log π,  with no gradient through the ratio
"""

from upweight.losses.batch import Batch
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.policy_gradient import advantage_weighted, old_log_ratios, regularized
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


@advantage_weighted
def cispo_loss(batch: Batch, settings: PolicyGradientSettings) -> Loss:
    """Summed over tokens."""
    ratios = bounded_exp(old_log_ratios(batch)).detach()
    weights = ratios.clamp(*settings.ratio_bounds)
    losses = -weights * masked(batch.advantages, batch.mask) * masked(batch.logprobs, batch.mask)
    metrics = {
        "loss/policy": Mean.of(losses, batch.mask),
        "ratio": Mean.of(ratios, batch.mask),
        "clipped_share": Mean.of(weights != ratios, batch.mask),
    }
    loss = Loss(losses.sum(), metrics, per="token")
    return regularized(loss, batch, settings.kl_weight, settings.entropy_weight)


CISPO = Method(
    "cispo",
    Rollouts(batches=4),
    cispo_loss,
    PolicyGradientSettings,
    {"clip": "off", "clip_high": 4.0, "kl_weight": 0.0},
)
