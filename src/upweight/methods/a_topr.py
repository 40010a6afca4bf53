"""TOPR (Le Roux et al., 2025) on advantages, and token by token.

A good answer is imitated. A bad one is pushed down under the importance weight min(1, π / π_ref),
so the push on a token fades as it falls. With d a token's log(π / π_ref):

    A > 0:  -A·d
    A < 0:  -w·A·elu(d),  whose slope in d is that weight

With w = 1, what good and bad answers share would cancel, such as a format that the model has yet
to learn. With w = 0, half of the logs would teach nothing.
"""

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.numerics import masked
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.logs.source import Logs


class TOPRSettings(Settings):
    """w in the loss."""

    negative_weight: NonNegativeFloat = 0.5
    """How hard bad answers are pushed down, where good ones are raised with a weight of 1."""


def topr_loss(batch: Batch, settings: TOPRSettings) -> Loss:
    """Summed over completions. It is 0 for the reference itself."""
    log_ratios, advantages = batch.log_ratios, masked(batch.advantages, batch.mask)
    tapered = log_ratios.where(log_ratios > 0, log_ratios.clamp(max=0).expm1())
    good = -batch.sum(advantages.clamp(min=0) * log_ratios)
    bad = -settings.negative_weight * batch.sum(advantages.clamp(max=0) * tapered)
    metrics = {
        "nll": Mean.of(-batch.logprobs, batch.mask),
        "log_ratio": Mean.of(log_ratios.sum(-1)),
        "loss/good": Mean.of(good),
        "loss/bad": Mean.of(bad),
    }
    return Loss((good + bad).sum(), metrics)


A_TOPR = Method("a_topr", Logs(), topr_loss, TOPRSettings, auto={"scores": 1, "unscored": 1})
