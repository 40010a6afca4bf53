"""How much better than expected a token or an answer turned out. None carries a gradient."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from upweight.errors import UserError
from upweight.losses.numerics import masked


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and returns (Schulman et al., 2016).

    All tensors are [completions, tokens]. Tokens outside the mask are no actions: they are passed
    over, and discount nothing. After its last token a completion is worth nothing.
    """
    order = (~mask).argsort(dim=-1, stable=True)  # the trained tokens first
    rewards, values = (masked(each.detach(), mask).gather(-1, order) for each in (rewards, values))
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    back = order.argsort(dim=-1)
    return advantages.gather(-1, back), (advantages + values).gather(-1, back)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Standardise the real values. A single one stays as it is, since centring would erase it."""
    whitened = masked(values.detach(), mask)
    if mask.sum() > 1:
        centred = _centred(whitened[mask])
        whitened[mask] = centred * (centred.var() + 1e-8).rsqrt()
    return whitened


def group_advantages(
    groups: Sequence[Tensor], scale: Literal["group", "batch", "none"], leave_one_out: bool = False
) -> list[Tensor]:
    """Each prompt's rewards minus their mean, or with `leave_one_out` minus the others' mean.

    That is divided by 1e-4 + the sample deviation of the prompt's rewards, of all, or by nothing.
    """
    if min(map(len, groups)) < 2:
        raise UserError(
            "Answers are compared with others to their prompt. Set --samples to 2 or more."
        )
    overall = _centred(torch.cat(list(groups))).std()
    advantages = []
    for rewards in groups:
        centred = _centred(rewards.detach())
        deviation = centred.std() if scale == "group" else overall
        if leave_one_out:
            centred = centred * len(rewards) / (len(rewards) - 1)
        advantages.append(centred if scale == "none" else centred / (deviation + 1e-4))
    return advantages


def decoupled_advantages(groups: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """GDPO (Liu et al., 2026). Each group is [completions, rewards], with NaN where none applies.

    Each reward is standardised within its prompt, and their weighted sum over all prompts.
    """
    summed = []
    for rewards in groups:
        advantages = torch.zeros(rewards.shape)
        for column, known in enumerate(rewards.isfinite().T):
            if known.sum() > 1:
                advantages[known, column] = group_advantages([rewards[known, column]], "group")[0]
        summed.append(advantages @ weights)
    return group_advantages(summed, "batch")


def _centred(values: Tensor) -> Tensor:
    # The mean of equal floats can differ from them; the mean of zeros cannot.
    shifted = (values - values[..., :1]).float()
    return shifted - shifted.mean(-1, keepdim=True)
