"""PRO (Song et al., 2023): in a ranking, each answer must beat all those below it.

An answer's score is its mean log-prob. Each rival's is scaled by how far its reward falls short,
and the winner's own by the largest of those gaps. With scores s and those scales τ, rank k adds

    logsumexp(τⱼ·sⱼ over j ≥ k) - τₖ·sₖ

A gap is negative where the data's rewards contradict its order.
"""

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.preference import margin_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.comparisons.source import Rankings

if TYPE_CHECKING:
    from torch import Tensor


class PROSettings(Settings):
    """One answer of each ranking is also imitated."""

    sft_weight: NonNegativeFloat = 0.05
    """The weight of the supervised term, times (K - 1)² in a ranking of K answers."""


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
        ranking = _ranking_loss(scores, rewards)
        supervised = -settings.sft_weight * (len(scores) - 1) ** 2 * logprobs.sum()
        metrics = {"loss/ranking": Mean.of(ranking.total), "loss/sft": Mean.of(supervised)}
        loss += Loss(supervised, metrics) + ranking
    return loss


def _ranking_loss(scores: "Tensor", rewards: "Tensor") -> Loss:
    """The gradient is summed rank by rank, since autograd would keep a number for every pair."""
    fixed = scores.detach()
    gradient = fixed.new_zeros(len(fixed))
    loss = Loss(fixed.new_zeros(()), margin_metrics(fixed[:0]))
    for rank in range(len(fixed) - 1):
        gaps = rewards[rank] - rewards[rank:]
        gaps[0] = gaps[1:].max()
        logprobs = (gaps * fixed[rank:]).log_softmax(0)
        errors = logprobs.exp()
        errors[0] -= 1
        gradient[rank:] += gaps * errors
        loss += Loss(-logprobs[0], margin_metrics(fixed[rank] - fixed[rank + 1 :]))
    return loss + Loss((gradient * (scores - fixed)).sum())  # which adds 0, with that gradient


PRO = Method("pro", Rankings(), pro_loss, PROSettings, auto={"pairs": 2})
