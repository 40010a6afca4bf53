"""REINFORCE on logs that tapers off for bad answers, as in TOPR (Le Roux et al., 2025).

With D an answer's log(π / π_ref), and F the nats that its falling tokens have lost together:

    A > 0:  -A · D
    A < 0:  w · [max(0, |A| - F / T)] · D,  with no gradient through the bracket

So a good answer is imitated, and a bad one is pushed down by a bounded amount. Tokens that rose
do not count against F, or learning a format would keep the push on the rest going for ever. With
w below 1, what good and bad answers share is imitated too, where it would otherwise cancel.
"""

from pydantic import NonNegativeFloat, PositiveFloat

from upweight.losses.batch import Batch
from upweight.losses.numerics import masked
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.logs.source import Logs

_USUAL_NATS = 20.0
"""As far as a_reg lowers an answer whose advantage is -1."""


class TOPRSettings(Settings):
    """w and T in the loss."""

    negative_weight: NonNegativeFloat = 0.8
    """How hard bad answers are pushed down, where good ones are raised with a weight of 1.
    At 1, what both share cancels at first. At 0, bad answers teach nothing."""
    taper_nats: PositiveFloat = _USUAL_NATS
    """How far an answer with an advantage of -1 is pushed down. Clear ratings make it 120."""


def topr_loss(batch: Batch, settings: TOPRSettings) -> Loss:
    """Summed over completions. It is 0 for the reference itself."""
    log_ratios, advantages = batch.log_ratios, masked(batch.advantages, batch.mask)
    fallen = -log_ratios.detach().clamp(max=0).sum(-1, keepdim=True)
    # Pushed as far as the rest, an answer's last token would teach the model never to stop.
    is_end = batch.mask.cumsum(-1) == batch.mask.sum(-1, keepdim=True)
    end_nats = min(settings.taper_nats, _USUAL_NATS)
    faded = (fallen / end_nats).where(is_end, fallen / settings.taper_nats)
    push = (-advantages - faded).clamp(min=0)
    good = -batch.sum(advantages.clamp(min=0) * log_ratios)
    bad = settings.negative_weight * batch.sum(push * log_ratios)
    metrics = {
        "nll": Mean.of(-batch.logprobs, batch.mask),
        "log_ratio": Mean.of(log_ratios.sum(-1)),
        "loss/good": Mean.of(good),
        "loss/bad": Mean.of(bad),
    }
    return Loss((good + bad).sum(), metrics)


A_TOPR = Method("a_topr", Logs(), topr_loss, TOPRSettings, auto={"scores": 1, "unscored": 1})
