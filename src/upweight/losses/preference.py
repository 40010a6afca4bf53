"""Losses on answers that were compared or scored: DPO, PRO and those of reward models."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from upweight.losses.records import Loss, Mean


def dpo_loss(
    chosen: Tensor,  # [pairs]: each answer's summed log-probs, as are the next three
    rejected: Tensor,
    reference_chosen: Tensor | None,
    reference_rejected: Tensor | None,
    beta: float,
) -> Loss:
    """-log sigmoid of the margin in implicit reward, β·log(π/π_ref), summed over pairs.

    Rafailov et al., 2023. Without a reference the implicit reward is β·log π.
    """

    def implicit_reward(policy: Tensor, reference: Tensor | None) -> Tensor:
        return beta * (policy.float() - (0 if reference is None else reference.detach().float()))

    chosen_rewards = implicit_reward(chosen, reference_chosen)
    rejected_rewards = implicit_reward(rejected, reference_rejected)
    margins = chosen_rewards - rejected_rewards
    losses = -logsigmoid(margins)
    figures = {
        "loss/dpo": Mean.of(losses),
        "chosen_logprob": Mean.of(chosen),
        "rejected_logprob": Mean.of(rejected),
        "chosen_reward": Mean.of(chosen_rewards),
        "rejected_reward": Mean.of(rejected_rewards),
    }
    return Loss(losses.sum(), figures | _margin_figures(margins))


def pro_loss(
    logprob_sums: Tensor,  # [K], best first
    lengths: Tensor,  # [K]
    rewards: Tensor,  # [K], raw
    sft_index: int,
    sft_weight: float,
) -> Loss:
    """PRO (Song et al., 2023) for one ranking: each answer must beat all those below it.

    An answer's score is its mean log-prob. Each rival's is scaled by how far its reward falls
    short, and the winner's own by the largest of those gaps.
    """
    logprob_sums, rewards = logprob_sums.float(), rewards.detach().float()
    scores = logprob_sums / lengths
    ranking = scores.new_zeros(())
    for rank in range(len(scores) - 1):
        gaps = rewards[rank] - rewards[rank + 1 :]
        scaled = torch.cat([gaps.max()[None], gaps]) * scores[rank:]
        ranking = ranking - scaled.log_softmax(0)[0]
    supervised = -sft_weight * (len(scores) - 1) ** 2 * logprob_sums[sft_index]
    figures = {"loss/ranking": Mean.of(ranking), "loss/sft": Mean.of(supervised)}
    return Loss(ranking + supervised, figures | _margin_figures(_pair_margins(scores)))


def ranking_loss(scores: Tensor) -> Loss:
    """For one ranking's scores, best first: the mean over its pairs of -log sigmoid(margin)."""
    margins = _pair_margins(scores.float())
    loss = -logsigmoid(margins).sum() / max(len(margins), 1)
    return Loss(loss, {"loss/ranking": Mean.of(loss)} | _margin_figures(margins))


def regression_loss(scores: Tensor, targets: Tensor) -> Loss:
    """Squared error, summed over answers."""
    errors = scores.float() - targets.detach().float()
    losses = errors.square()
    figures = {"loss/regression": Mean.of(losses), "absolute_error": Mean.of(errors.abs())}
    return Loss(losses.sum(), figures)


def _pair_margins(scores: Tensor) -> Tensor:
    better, worse = torch.triu_indices(len(scores), len(scores), offset=1, device=scores.device)
    return scores[better] - scores[worse]


def _margin_figures(margins: Tensor) -> dict[str, Mean]:
    """A tie counts as half right, so that a model that knows nothing scores 0.5."""
    return {"margin": Mean.of(margins), "accuracy": Mean.of((margins.sign() + 1) / 2)}
