"""DPO (Rafailov et al., 2023): -log sigmoid of the margin in implicit reward, β·log(π / π_ref).

Its variants are other functions of the two answers' implicit rewards, under TRL's names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from upweight.losses.batch import Batch
from upweight.losses.numerics import logsigmoid
from upweight.losses.preference import pair_metrics
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import BetaSettings
from upweight.sources.comparisons.source import Pairs

if TYPE_CHECKING:
    from torch import Tensor


class DPOSettings(BetaSettings):
    """Which of DPO's losses."""

    dpo_loss: Literal[
        "sigmoid", "hinge", "robust", "apo_zero", "apo_down", "nca_pair", "bco_pair", "sppo_hard"
    ] = "sigmoid"
    """sigmoid is DPO's own. The others are as in TRL."""
    label_smoothing: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """For --dpo-loss robust: the share of pairs that are taken to be the wrong way round."""

    @model_validator(mode="after")
    def _smoothing_is_used(self) -> Self:
        usual = type(self).model_fields["label_smoothing"].default
        if self.label_smoothing != usual and self.dpo_loss != "robust":
            raise ValueError("--label-smoothing is for --dpo-loss robust. Give that too.")
        return self


def _robust(chosen: Tensor, rejected: Tensor, settings: DPOSettings) -> Tensor:
    """Unbiased where that share of the labels is flipped (Chowdhury et al., 2024)."""
    margin, flipped = chosen - rejected, settings.label_smoothing
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


_LOSSES: dict[str, Callable[[Tensor, Tensor, DPOSettings], Tensor]] = {
    "sigmoid": lambda good, bad, _: -logsigmoid(good - bad),
    "hinge": lambda good, bad, _: (1 - (good - bad)).relu(),
    "robust": _robust,
    "apo_zero": lambda good, bad, _: (-good).sigmoid() + bad.sigmoid(),
    "apo_down": lambda good, bad, _: good.sigmoid() + (bad - good).sigmoid(),
    "nca_pair": lambda good, bad, _: -logsigmoid(good) - (logsigmoid(-good) + logsigmoid(-bad)) / 2,
    "bco_pair": lambda good, bad, _: -logsigmoid(good) - logsigmoid(-bad),
    "sppo_hard": lambda good, bad, s: ((good - 0.5).square() + (bad + 0.5).square()) / s.beta**2,
}


def dpo_loss(batch: Batch, settings: DPOSettings) -> Loss:
    """Summed over pairs. With --reference-free the implicit reward is β·log π."""
    log_ratios = batch.logprobs if batch.reference_logprobs is None else batch.log_ratios
    rewards = settings.beta * batch.sum(log_ratios)
    losses = _LOSSES[settings.dpo_loss](*batch.pairs(rewards), settings)
    return Loss(losses.sum(), {"loss/dpo": Mean.of(losses), **pair_metrics(batch, rewards)})


DPO = Method(
    "dpo",
    Pairs(reference="optional"),
    dpo_loss,
    DPOSettings,
    {"beta": 0.1},
    auto={"pairs": 1, "scores": 4},
)
