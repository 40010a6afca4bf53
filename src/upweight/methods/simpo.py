"""SimPO (Meng et al., 2024): DPO's loss on mean log-probs, with a margin and no reference."""

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.numerics import logsigmoid
from upweight.losses.preference import pair_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Pairs


class SimPOSettings(BetaSettings):
    """The implicit reward is β times an answer's mean log-prob."""

    simpo_gamma: NonNegativeFloat = 0.5
    """The margin in implicit reward by which the chosen answer should win."""


def simpo_loss(batch: Batch, settings: SimPOSettings) -> Loss:
    """Summed over pairs."""
    rewards = settings.beta * batch.mean(batch.logprobs)
    chosen, rejected = batch.pairs(rewards)
    losses = -logsigmoid(chosen - rejected - settings.simpo_gamma)
    return Loss(losses.sum(), {"loss/simpo": Mean.of(losses), **pair_metrics(batch, rewards)})


SIMPO = Method(
    "simpo", Pairs(reference=False, per_token=True), simpo_loss, SimPOSettings, {"beta": 2.0}
)
