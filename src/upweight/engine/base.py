"""What every engine offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.head import Head
from upweight.engine.sampler import Sampler

Ids = Sequence[int]


@dataclass(frozen=True)
class AnswerStates:
    """The model's state just before each answer token, for all answers laid end to end."""

    hidden: Tensor  # [tokens, width]
    head: Head | Tensor
    """The vocabulary head, still to be applied, or the logits if the model already did that."""


class Engine(Protocol):
    def cost(self, groups: Sequence[Group]) -> int:
        """The positions, padding included, that one pass over `groups` computes."""

    def answer_states(self, groups: Sequence[Group]) -> AnswerStates: ...

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        """Each prompt's last-layer states, from the encoder if there is one."""

    def decode(self, sampler: Sampler) -> None:
        """Feed `sampler` logits until all its rows have ended."""


def pad(rows: Sequence[Ids], device: torch.device, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and their boolean mask. The mask comes from lengths, so the filler id is arbitrary."""
    width = max(map(len, rows))
    filled = [
        [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))
        for row in rows
    ]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(filled, device=device), (mask.flip(1) if left else mask).to(device)
