"""Advantage regression: fit the policy's log-ratio to the advantage.

The policy that maximises reward - β·KL has β · log(π / π_ref) = R - V on every answer, whoever
wrote it. With D the answer's log-ratio, the squared error of that equation is, up to a constant,

    (β·D - A)² / 2β  =  -A·D  +  β·D² / 2

The first term raises good answers and lowers bad ones. The second stops both at D = A / β.
Where sentences were scored, each has its own A and D, or one could fall as far as another rose.
"""

import torch
from torch import Tensor

from upweight.losses.numerics import masked
from upweight.losses.records import Loss, Mean


def advantage_regression_loss(
    logprobs: Tensor,  # [answers, tokens]
    reference_logprobs: Tensor,  # [answers, tokens]
    mask: Tensor,  # [answers, tokens]
    advantages: Tensor,  # [answers, tokens]: the answer's or, if they were scored, the sentence's
    sentences: Tensor,  # [answers, tokens]: each token's sentence, or 0
    kl_weight: float,
) -> Loss:
    """The loss, summed over answers. It is 0 for the reference itself."""
    log_ratios = masked(logprobs, mask) - masked(reference_logprobs.detach(), mask)
    moved = torch.zeros_like(log_ratios).scatter_add(-1, sentences, log_ratios)
    policy = -(masked(advantages, mask) * log_ratios).sum(-1)
    anchor = kl_weight * moved.square().sum(-1) / 2
    figures = {
        "nll": Mean.of(-logprobs, mask),
        "log_ratio": Mean.of(log_ratios.sum(-1)),
        "loss/policy": Mean.of(policy),
        "loss/kl": Mean.of(anchor),
    }
    return Loss((policy + anchor).sum(), figures)
