"""RLOO (Ahmadian et al., 2024): each answer is one action, and the others are its baseline."""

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
def rloo_loss(batch: Batch, settings: PolicyGradientSettings) -> Loss:
    """Summed over completions. The KL penalty is already in the advantages."""
    loss = sequence_clipped_loss(batch, batch.sum(old_log_ratios(batch)), settings.ratio_bounds)
    return regularized(loss, batch, entropy_weight=settings.entropy_weight)


RLOO = Method(
    "rloo",
    Rollouts("leave_one_out"),
    rloo_loss,
    PolicyGradientSettings,
    {"clip": 0.2, "kl_weight": 0.05, "scale_rewards": "none"},
)
