"""Splitting by prompt, so that no held-out prompt is also trained on."""

import hashlib
import heapq
import json
import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import xxhash

from upweight.data.records import Example, RewardKind, as_messages

HeldOut = Literal["val", "test"]

ID_BYTES = 8
COPY_MARK = "#"
"""In a context, what follows it only tells copies of one task apart."""
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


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


def prompt_id(example: Example) -> bytes:
    """Equal for prompts that differ only in spacing, case, Unicode form or a closing mark.

    Plain text is a user's turn, and fields such as a turn's id or time do not count.
    """
    if not example._prompt_id:
        object.__setattr__(example, "_prompt_id", _hashed(example))
    return example._prompt_id


def _hashed(example: Example) -> bytes:
    turns: list[Any] = as_messages(example.prompt)
    said = [(one.get("role"), _folded(one.get("content")), one.get("tool_calls")) for one in turns]
    parts = [
        said,
        example.context.partition(COPY_MARK)[0],
        [picture.digest for picture in example.images],
    ]
    return xxhash.xxh3_64_digest(json.dumps(parts, default=str).encode())


def _folded(content: object) -> str:
    text = str(content)
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).translate(_QUOTES)
    return "".join(text.casefold().split()).rstrip(".?!\u3002")


def hold_out(
    examples: Sequence[Example],
    count: int,
    seed: int,
    by_id: bool = False,
    avoid: Container[bytes] = (),
    identify: Callable[[Example], bytes] = prompt_id,
) -> tuple[list[Example], list[Example]]:
    """The rest, and the examples of `count` prompts, each in their original order.

    A hash of seed and key decides, so reordering a file holds out the same prompts. With
    `by_id`, examples of one id stay together, and the ids to `avoid` are drawn last.
    """
    tickets = [
        hashlib.blake2b(f"{seed}:{example.key}".encode(), digest_size=16).digest()
        for example in examples
    ]
    if by_id:
        ids = list(map(identify, examples))
        shared: dict[bytes, bytes] = {}
        for name, ticket in zip(ids, tickets, strict=True):
            # Compare the hashes' ends: their minimum would favour prompts of many spellings.
            shared[name] = min(shared.get(name, ticket), ticket, key=lambda one: one[8:])
        tickets = [bytes([name in avoid]) + shared[name] for name in ids]
    drawn = set(heapq.nsmallest(count, set(tickets)))
    rest: list[Example] = []
    held: list[Example] = []
    for example, ticket in zip(examples, tickets, strict=True):
        (held if ticket in drawn else rest).append(example)
    return rest, held


def has_ratings(examples: Sequence[Example]) -> bool:
    """Whether the data says of any answer that it is better than another."""
    rewards = set()
    for one in (one for example in examples for one in example.completions):
        rewards |= {one.reward} - {None}
        if one.ranking is not None or len(rewards) > 1:
            return True
    return False
