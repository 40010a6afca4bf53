"""The offline objectives of A-LoL (Baheti et al., 2024), which all have one form:

    loss = Σ_t weight_t · importance_t · -log π(y_t)  +  kl_weight · Σ_t KL_t

They differ in the weight and in the importance, neither of which carries a gradient. A token's
weight is its answer's or, where sentences were scored, its sentence's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.records import Loss, Mean

_GOLD_FLOOR = 0.1


def _uniform(logprobs: Tensor) -> Tensor:
    return torch.ones_like(logprobs)


def _own_probability(logprobs: Tensor) -> Tensor:
    return logprobs.exp().clamp(min=_GOLD_FLOOR)


def _answer_ratio(log_ratios: Tensor) -> Tensor:
    return bounded_exp(log_ratios.sum(-1, keepdim=True)).expand_as(log_ratios)


@dataclass(frozen=True, slots=True)
class Objective:
    importance: Callable[[Tensor], Tensor] = _uniform
    """One weight per token, from log π, or from log π - log π_ref if `ratio` is set."""
    ratio: bool = False
    """The importance is a ratio to the reference: it is clipped, and a KL penalty replaces it."""
    weighted: bool = True
    """By the reward or the advantage, as settings/families.py says."""


OBJECTIVES = {
    "nll": Objective(weighted=False),
    "wbc": Objective(),
    "r_gold": Objective(_own_probability),
    "r_lol": Objective(_answer_ratio, ratio=True),
    "a_lol": Objective(_answer_ratio, ratio=True),
    "a_lol_ref_free": Objective(),
    "a_lol_seq": Objective(bounded_exp, ratio=True),
    "a_lol_kl": Objective(),  # with a KL weight by default
}


def offline_loss(
    objective: Objective,
    logprobs: Tensor,  # [answers, tokens]
    mask: Tensor,  # [answers, tokens]
    weights: Tensor,  # [answers] or [answers, tokens]: rewards or advantages
    reference_logprobs: Tensor | None = None,  # [answers, tokens]
    clip: float | None = None,
    kl_weight: float = 0.0,
    token_kl: Tensor | None = None,  # [answers, tokens], from any estimator in kl.py
) -> Loss:
    """The loss, summed over answers. Clipping bounds a weight and never zeroes a gradient."""
    logprobs = masked(logprobs, mask)
    figures = {"nll": Mean.of(-logprobs, mask)}

    if not objective.ratio:
        importance = objective.importance(logprobs.detach())
    elif kl_weight:
        importance = _uniform(logprobs)
    elif reference_logprobs is None:
        raise ValueError("This objective needs the reference's log-probs.")
    else:
        ratios = objective.importance((logprobs - masked(reference_logprobs, mask)).detach())
        importance = ratios if clip is None else ratios.clamp(1 - clip, 1 + clip)
        figures["clipped_share"] = Mean.of(importance != ratios, mask)
    figures["importance_weight"] = Mean.of(importance, mask)

    if objective.weighted:
        by_token = weights.detach().float().reshape(len(mask), -1).expand_as(mask)
        # A negative weight would reward pushing an answer down without limit.
        importance = importance * masked(by_token, mask).clamp(min=0)
    losses = -(importance * logprobs).sum(-1)
    figures["loss/policy"] = Mean.of(losses)

    if kl_weight:
        if token_kl is None:
            raise ValueError("A KL weight needs the KL of each token.")
        divergences = masked(token_kl, mask).sum(-1)
        figures |= {"kl": Mean.of(divergences), "loss/kl": Mean.of(kl_weight * divergences)}
        losses = losses + kl_weight * divergences
    return Loss(losses.sum(), figures)
