"""What earlier passes computed, so that a sequence that opens alike computes only its rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Segment:
    """The tokens that one pass computed. It is valid while the weights stay the same.

    Each token has an address, which no token of another segment has.
    """

    addresses: range
    paths: Mapping[bytes, np.ndarray]
    """For each sequence of the pass, its tokens' addresses, here and in earlier segments."""
    keys: Mapping[int, Tensor]
    """By layer, as [keys and values, heads, tokens, size]."""
    outputs: Sequence[Tensor] = ()
    """Each is [tokens, ...]: the last hidden states, and then any router logits."""


class PrefixCache:
    """The prompts of earlier calls, as from one turn of a conversation to the next."""

    def __init__(self, max_tokens: int) -> None:
        """What comes after `max_tokens` is not kept, and so is computed again."""
        self._max_tokens = max_tokens
        self.segments: list[Segment] = []

    @property
    def tokens(self) -> int:
        return sum(len(segment.addresses) for segment in self.segments)

    def has_room(self, tokens: int) -> bool:
        return self.tokens + tokens <= self._max_tokens

    def drop(self) -> bool:
        """Frees and disables the cache after running out of memory. False if it held nothing."""
        held, self.segments, self._max_tokens = bool(self.segments), [], 0
        return held
