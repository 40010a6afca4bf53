"""GRPO (Shao et al., 2024): PPO's clipped loss, with a prompt's other answers as the baseline."""

from upweight.losses.batch import Batch
from upweight.losses.policy_gradient import advantage_weighted, regularized, token_clipped_loss
from upweight.losses.records import Loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


@advantage_weighted
def grpo_loss(batch: Batch, settings: PolicyGradientSettings) -> Loss:
    """Summed over tokens."""
    loss = token_clipped_loss(batch, settings.ratio_bounds)
    return regularized(loss, batch, settings.kl_weight, settings.entropy_weight)


GRPO = Method(
    "grpo",
    Rollouts(),
    grpo_loss,
    PolicyGradientSettings,
    # The published KL weight. Without any, it games a classifier within a few dozen updates.
    {"clip": 0.2, "kl_weight": 0.04},
    auto={"prompts": 1, "judged": 2, "unscored": 4},
)
