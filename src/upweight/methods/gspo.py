"""GSPO (Zheng et al., 2025): clip one ratio for each answer, the geometric mean of its tokens'.

Such a mean stays far nearer to 1 than a single token's ratio, and so the clip is far tighter.
"""

from upweight.losses.batch import Batch
from upweight.losses.policy_gradient import (
    advantage_weighted,
    old_log_ratios,
    regularized,
    sequence_clipped_loss,
)
from upweight.losses.records import Loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


@advantage_weighted
def gspo_loss(batch: Batch, settings: PolicyGradientSettings) -> Loss:
    """Summed over completions."""
    loss = sequence_clipped_loss(batch, batch.mean(old_log_ratios(batch)), settings.ratio_bounds)
    return regularized(loss, batch, settings.kl_weight, settings.entropy_weight)


GSPO = Method(
    "gspo",
    Rollouts(batches=4),
    gspo_loss,
    PolicyGradientSettings,
    {"clip": 3e-4, "clip_high": 4e-4, "kl_weight": 0.0},
)
