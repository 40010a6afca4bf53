"""Imitation that wrong ratings do not mislead, and that learns from bad answers too.

With π an answer's whole probability:

    good:  -log π - λ·π
    bad:          + λ·π

The linear term is the expected rating. A minority of wrong ratings cannot move its optimum, as in
symmetric cross-entropy (Wang et al., 2019). It is near 0 until the model is about to write that
very answer. So imitation comes first, and a near miss is then pushed down only where it departs
from the good answer, since the tokens that they share are already certain.
"""

from pydantic import NonNegativeFloat

from upweight.losses.batch import Batch
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.base import Settings
from upweight.sources.ratings.source import Ratings


class RobustSettings(Settings):
    """λ in the loss."""

    rating_weight: NonNegativeFloat = 4.0
    """The weight of the expected rating, where imitation has a weight of 1."""


def robust_loss(batch: Batch, settings: RobustSettings) -> Loss:
    """Summed over completions."""
    assert batch.labels is not None
    logprobs, good = batch.sum(batch.logprobs), batch.labels
    linear = settings.rating_weight * logprobs.exp()
    metrics = {
        "nll": Mean.of(-batch.logprobs, batch.mask & good[:, None]),
        "probability/good": Mean.of(logprobs.exp(), good),
        "probability/bad": Mean.of(logprobs.exp(), ~good),
    }
    return Loss((-logprobs - linear).where(good, linear).sum(), metrics)


ROBUST_SFT = Method("robust_sft", Ratings(), robust_loss, RobustSettings, auto={"near_misses": 1})
