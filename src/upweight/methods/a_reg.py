"""Advantage regression: fit the policy's log-ratio to the advantage.

The policy that maximises reward - β·KL has β · log(π / π_ref) = R - V on every answer, whoever
wrote it. With D the answer's log-ratio, the squared error of that equation is, up to a constant,

    (β·D - A)² / 2β  =  -A·D  +  β·D² / 2

The first term raises good answers and lowers bad ones. The second stops both at D = A / β.
Where sentences were scored, each has its own A and D, or one could fall as far as another rose.
"""

from typing import Self

from pydantic import model_validator

from upweight.losses.batch import Batch
from upweight.losses.numerics import masked
from upweight.losses.records import Loss, Mean
from upweight.methods.method import Method
from upweight.settings.losses import KLSettings
from upweight.sources.logs.source import Logs


class RegressionSettings(KLSettings):
    """β is the KL weight."""

    @model_validator(mode="after")
    def _anchored(self) -> Self:
        if not self.kl_weight:
            raise ValueError(
                "a_reg needs a --kl-weight above 0, or it would push bad answers down for ever."
            )
        return self


def regression_loss(batch: Batch, settings: RegressionSettings) -> Loss:
    """Summed over completions. It is 0 for the reference itself."""
    assert batch.sentences is not None and settings.kl_weight
    log_ratios = batch.log_ratios
    by_sentence = log_ratios.new_zeros(log_ratios.shape).scatter_add(
        -1, batch.sentences, log_ratios
    )
    policy = -(masked(batch.advantages, batch.mask) * log_ratios).sum(-1)
    anchor = settings.kl_weight * by_sentence.square().sum(-1) / 2
    metrics = {
        "nll": Mean.of(-batch.logprobs, batch.mask),
        "log_ratio": Mean.of(log_ratios.sum(-1)),
        "loss/policy": Mean.of(policy),
        "loss/kl": Mean.of(anchor),
    }
    return Loss((policy + anchor).sum(), metrics)


A_REG = Method(
    "a_reg",
    Logs(val_metric="regression_loss"),
    regression_loss,
    RegressionSettings,
    # Rounds pass over the same answers often, so D comes nearer to A / β.
    {"kl_weight": lambda given: 0.1 if given.get("rounds") else 0.05},
    auto={"judged": 1, "rounds": 1, "scores": 2, "unscored": 2, "prompts": 2, "pairs": 3},
)
