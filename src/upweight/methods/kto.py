"""KTO (Ethayarajh et al., 2024): learn from thumbs up and down, without pairs.

With D an answer's log(π / π_ref), and z an estimate of the policy's KL from the reference:

    desirable:    1 - sigmoid(β·(D - z))
    undesirable:  1 - sigmoid(β·(z - D))
"""

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Labels


class KTOSettings(BetaSettings):
    """The two weights make up for labels of which one is rarer."""

    desirable_weight: NonNegativeFloat = 1.0
    """The weight of the loss on desirable answers. If they are the rarer, it makes up for that."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of the loss on undesirable answers, likewise."""


def kto_loss(batch: Batch, settings: KTOSettings) -> Loss:
    """Summed over completions."""
    assert batch.labels is not None
    rewards = settings.beta * batch.sum(batch.log_ratios)
    gains = rewards - settings.beta * max(batch.mismatched_kl, 0.0)
    desirable = settings.desirable_weight * (-gains).sigmoid()
    losses = desirable.where(batch.labels, settings.undesirable_weight * gains.sigmoid())
    metrics = {
        "loss/kto": Mean.of(losses),
        "chosen_reward": Mean.of(rewards, batch.labels),
        "rejected_reward": Mean.of(rewards, ~batch.labels),
    }
    return Loss(losses.sum(), metrics)


KTO = Method("kto", Labels(), kto_loss, KTOSettings, {"beta": 0.1})
