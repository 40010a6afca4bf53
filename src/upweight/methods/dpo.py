"""DPO (Rafailov et al., 2023): -log sigmoid of the margin in implicit reward, β·log(π / π_ref)."""

from upweight.losses.batch import Batch
from upweight.losses.numerics import logsigmoid
from upweight.losses.preference import pair_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Pairs


def dpo_loss(batch: Batch, settings: BetaSettings) -> Loss:
    """Summed over pairs. With --reference-free the implicit reward is β·log π."""
    log_ratios = batch.logprobs if batch.reference_logprobs is None else batch.log_ratios
    rewards = settings.beta * batch.sum(log_ratios)
    chosen, rejected = batch.pairs(rewards)
    losses = -logsigmoid(chosen - rejected)
    return Loss(losses.sum(), {"loss/dpo": Mean.of(losses), **pair_metrics(batch, rewards)})


DPO = Method(
    "dpo",
    Pairs(reference="optional"),
    dpo_loss,
    BetaSettings,
    {"beta": 0.1},
    auto={"pairs": 1, "scores": 4},
)
