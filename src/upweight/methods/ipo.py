"""IPO (Azar et al., 2023): regress the margin in log-ratio on 1 / 2β, so that it cannot run away.

Log-ratios are means over an answer's tokens, as in TRL, so that one β suits any length.
"""

from upweight.losses.batch import Batch
from upweight.losses.preference import pair_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Pairs


def ipo_loss(batch: Batch, settings: BetaSettings) -> Loss:
    """Summed over pairs."""
    log_ratios = batch.mean(batch.log_ratios)
    chosen, rejected = batch.pairs(log_ratios)
    losses = (chosen - rejected - 1 / (2 * settings.beta)).square()
    metrics = pair_metrics(batch, settings.beta * log_ratios)
    return Loss(losses.sum(), {"loss/ipo": Mean.of(losses), **metrics})


IPO = Method("ipo", Pairs(per_token=True), ipo_loss, BetaSettings, {"beta": 0.1})
