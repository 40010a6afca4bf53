"""PPO (Schulman et al., 2017): a critic spreads each reward over the tokens that led to it."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from upweight.losses.batch import Batch
from upweight.losses.policy_gradient import clipped_value_loss, regularized, token_clipped_loss
from upweight.losses.records import Loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


class PPOSettings(PolicyGradientSettings):
    """The critic is trained beside the policy."""

    value_weight: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    value_clip: PositiveFloat | Literal["off"] = 0.2
    """How far a value may move from its rollout's estimate before the loss is clipped."""


def ppo_loss(batch: Batch, settings: PPOSettings) -> Loss:
    """Summed over tokens. The KL penalty is already in the advantages."""
    assert batch.values
    clip = None if settings.value_clip == "off" else settings.value_clip
    loss = token_clipped_loss(batch, settings.ratio_bounds)
    loss += clipped_value_loss(batch.values, batch.mask, clip) * settings.value_weight
    return regularized(loss, batch, entropy_weight=settings.entropy_weight)


PPO = Method(
    "ppo",
    Rollouts("gae", batches=4),
    ppo_loss,
    PPOSettings,
    {"clip": 0.2, "kl_weight": 0.05, "samples": 1, "rollout_epochs": 2},
    auto={"prompts": 3, "judged": 3, "unscored": 5},
)
