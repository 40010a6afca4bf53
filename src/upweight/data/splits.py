"""Splitting by prompt, so that no held-out prompt is also trained on."""

import hashlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from upweight.data.records import Example, RewardKind

HeldOut = Literal["val", "test"]


@dataclass(frozen=True)
class Splits:
    """A run's training, validation and test examples."""

    train: Sequence[Example]
    val: Sequence[Example] = ()
    test: Sequence[Example] = ()
    reward_kind: RewardKind = "scores"

    @property
    def held_out(self) -> dict[HeldOut, Sequence[Example]]:
        return {"val": self.val, "test": self.test}

    @property
    def by_name(self) -> dict[str, Sequence[Example]]:
        return {"train": self.train, "val": self.val, "test": self.test}


def hold_out(
    examples: Sequence[Example], count: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """The rest, and the examples of `count` prompts, each in their original order.

    A hash of seed and key decides, so reordering a file holds out the same prompts.
    """
    tickets = [
        hashlib.blake2b(f"{seed}:{example.key}".encode(), digest_size=16).digest()
        for example in examples
    ]
    drawn = set(heapq.nsmallest(count, set(tickets)))
    rest: list[Example] = []
    held: list[Example] = []
    for example, ticket in zip(examples, tickets, strict=True):
        (held if ticket in drawn else rest).append(example)
    return rest, held
