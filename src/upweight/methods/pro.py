"""PRO (Song et al., 2023): in a ranking, each answer must beat all those below it.

An answer's score is its mean log-prob. Each rival's is scaled by how far its reward falls short,
and the winner's own by the largest of those gaps.
"""

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.preference import all_margins, margin_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.comparisons.source import Rankings


class PROSettings(Settings):
    """One answer of each ranking is also imitated."""

    sft_weight: NonNegativeFloat = 0.05
    """The weight of the supervised term."""


def pro_loss(batch: Batch, settings: PROSettings) -> Loss:
    """Summed over rankings."""
    assert batch.rewards is not None and batch.labels is not None
    imitated = batch.sum(batch.logprobs) * batch.labels
    columns = (
        each.split(list(batch.group_sizes))
        for each in (batch.mean(batch.logprobs), batch.rewards, imitated)
    )
    loss = Loss(imitated.new_zeros(()))
    for scores, rewards, logprobs in zip(*columns, strict=True):
        ranking = scores.new_zeros(())
        for rank in range(len(scores) - 1):
            gaps = rewards[rank] - rewards[rank:]
            gaps[0] = gaps[1:].max()
            ranking = ranking - (gaps * scores[rank:]).log_softmax(0)[0]
        supervised = -settings.sft_weight * (len(scores) - 1) ** 2 * logprobs.sum()
        metrics = {"loss/ranking": Mean.of(ranking), "loss/sft": Mean.of(supervised)}
        loss += Loss(ranking + supervised, metrics | margin_metrics(*all_margins(scores)))
    return loss


PRO = Method("pro", Rankings(), pro_loss, PROSettings, auto={"pairs": 2})
