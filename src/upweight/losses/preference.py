"""What the losses on compared answers share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from upweight.losses.batch import Batch
from upweight.losses.records import Mean

if TYPE_CHECKING:
    from torch import Tensor


def pair_metrics(batch: Batch, rewards: Tensor) -> dict[str, Mean]:
    """`rewards` are the implicit ones, for each completion."""
    chosen, rejected = batch.pairs(rewards)
    chosen_logprob, rejected_logprob = batch.pairs(batch.sum(batch.logprobs))
    return {
        "chosen_logprob": Mean.of(chosen_logprob),
        "rejected_logprob": Mean.of(rejected_logprob),
        "chosen_reward": Mean.of(chosen),
        "rejected_reward": Mean.of(rejected),
        **margin_metrics(chosen - rejected),
    }


def all_margins(scores: Tensor) -> tuple[Tensor, Tensor]:
    """For one ranking, best first: each score minus each other, and where it ranks higher."""
    margins = scores[:, None] - scores
    return margins, margins.new_ones(margins.shape).triu(1).bool()


def margin_metrics(margins: Tensor, mask: Tensor | None = None) -> dict[str, Mean]:
    """A tie counts as half right, so that a model that knows nothing scores 0.5."""
    return {"margin": Mean.of(margins, mask), "accuracy": Mean.of((margins.sign() + 1) / 2, mask)}
