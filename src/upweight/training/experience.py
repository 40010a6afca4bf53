"""The record that every source hands to a policy's forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from upweight.data.records import Group

UNKNOWN = torch.zeros(0)


@dataclass(frozen=True)
class Experience:
    """A group with what its source knows about it. What it does not know stays empty.

    Tensors hold a value for each completion token, end to end, unless marked.
    """

    group: Group
    advantages: Tensor = UNKNOWN
    reference_logprobs: Tensor = UNKNOWN
    sampled_logprobs: Tensor = UNKNOWN
    old_logprobs: Tensor = UNKNOWN
    """The policy's own before it trained on the rollout, where the sampler's are not those."""
    teacher_logprobs: Tensor = UNKNOWN
    values: Tensor = UNKNOWN
    returns: Tensor = UNKNOWN
    sentences: Tensor = UNKNOWN
    """The number of each token's sentence."""
    token_rewards: Tensor = UNKNOWN
    """A rollout's reward, on the tokens that earned it."""
    sentence_rewards: Tensor = UNKNOWN
    """The part of `token_rewards` that sentences earned."""
    rewards: Tensor = UNKNOWN  # [completions]
    labels: Tensor = UNKNOWN  # [completions]
    stopped: bool = True
    """False for a rollout that was cut off."""

    @property
    def mask(self) -> Tensor:
        return torch.tensor(self.group.loss_mask, dtype=torch.bool)

    @property
    def kl(self) -> Tensor:
        """An estimate, for each sampled token, of the policy's KL from the reference."""
        own = self.old_logprobs if len(self.old_logprobs) else self.sampled_logprobs
        return own - self.reference_logprobs

    def stored(self) -> dict[str, Any]:
        """For a checkpoint, whose tensors may share no memory."""
        return {key: it.clone() if isinstance(it, Tensor) else it for key, it in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(Group(*stored["group"]), **{k: v for k, v in stored.items() if k != "group"})
