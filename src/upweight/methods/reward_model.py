"""Reward models: a classifier that learns rankings (Bradley-Terry), or regresses on scores."""

from upweight.losses.batch import ScoreBatch
from upweight.losses.numerics import logsigmoid, masked
from upweight.losses.preference import all_margins, margin_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.reward_models.source import ScoredTexts


def reward_model_loss(batch: ScoreBatch, settings: Settings) -> Loss:
    """Squared errors, or for each ranking the mean over its pairs of -log sigmoid(margin)."""
    if batch.targets is not None:
        errors = batch.scores.float() - batch.targets
        losses = errors.square()
        metrics = {"loss/regression": Mean.of(losses), "absolute_error": Mean.of(errors.abs())}
        return Loss(losses.sum(), metrics)
    loss = Loss(batch.scores.new_zeros(()).float())
    for scores in batch.scores.float().split(list(batch.group_sizes)):
        margins, pairs = all_margins(scores)
        ranking = -masked(logsigmoid(margins), pairs).sum() / pairs.sum().clamp(min=1)
        loss += Loss(ranking, {"loss/ranking": Mean.of(ranking)} | margin_metrics(margins, pairs))
    return loss


REWARD_MODEL = Method("reward_model", ScoredTexts(), reward_model_loss)
