"""ORPO (Hong et al., 2024): imitate the chosen answer, and raise its odds over the rejected one's.

With p an answer's probability per token, and odds = p / (1 - p):

    loss = -log p_chosen  -  β · log sigmoid(log odds_chosen - log odds_rejected)
"""

from upweight.losses.batch import Batch
from upweight.losses.numerics import logsigmoid
from upweight.losses.preference import pair_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Pairs

_NEARLY_CERTAIN = -1e-7  # A log-prob of 0 has infinite odds.


def orpo_loss(batch: Batch, settings: BetaSettings) -> Loss:
    """Summed over pairs."""
    logprobs = batch.mean(batch.logprobs)
    log_odds = logprobs - (-logprobs.clamp(max=_NEARLY_CERTAIN).expm1()).log()
    chosen, rejected = batch.pairs(log_odds)
    supervised = -batch.pairs(logprobs)[0]
    odds_ratio = -settings.beta * logsigmoid(chosen - rejected)
    metrics = {"loss/sft": Mean.of(supervised), "loss/odds_ratio": Mean.of(odds_ratio)}
    metrics |= pair_metrics(batch, settings.beta * logprobs)
    return Loss((supervised + odds_ratio).sum(), metrics)


ORPO = Method(
    "orpo", Pairs(reference=False, per_token=True), orpo_loss, BetaSettings, {"beta": 0.1}
)
