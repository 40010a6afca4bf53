"""How much better than expected a token or an answer turned out. None carries a gradient."""

import torch
from torch import Tensor

from upweight.errors import UserError
from upweight.losses.numerics import masked


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and returns (Schulman et al., 2016).

    All tensors are [answers, tokens], padded on the right. After its last token an answer is
    worth nothing.
    """
    rewards, values = masked(rewards.detach(), mask), masked(values.detach(), mask)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Standardise the real values. A single one stays as it is, since centring would erase it."""
    whitened = masked(values.detach(), mask)
    if mask.sum() > 1:
        centred = _centred(whitened[mask])
        whitened[mask] = centred * (centred.var() + 1e-8).rsqrt()
    return whitened


def grpo_advantages(rewards: Tensor) -> Tensor:
    """(R - mean) / (sample deviation + 1e-4), within one prompt's rewards."""
    centred = _centred(_group(rewards))
    return centred / (centred.std(-1, keepdim=True) + 1e-4)


def rloo_advantages(rewards: Tensor) -> Tensor:
    """R minus the mean of the same prompt's other rewards."""
    size = rewards.shape[-1]
    return _centred(_group(rewards)) * size / (size - 1)


def _group(rewards: Tensor) -> Tensor:
    if rewards.shape[-1] < 2:
        raise UserError(
            "GRPO and RLOO compare answers to the same prompt. Set --samples to 2 or more."
        )
    return rewards.detach()


def _centred(values: Tensor) -> Tensor:
    # The mean of equal floats can differ from them; the mean of zeros cannot.
    shifted = (values - values[..., :1]).float()
    return shifted - shifted.mean(-1, keepdim=True)
