"""The keys and values of earlier prompts, so that a longer one computes only the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.kernels import varlen
from upweight.engine.kernels.attention import AttentionParams, PackedAttention
from upweight.engine.packing import PackedRow

_NOTHING = torch.zeros(0, dtype=torch.long)


class PrefixCache:
    """A pool of tokens' keys and values. It is valid while the weights stay the same."""

    def __init__(self, max_tokens: int) -> None:
        """What comes after `max_tokens` is not kept, and so is computed again."""
        self._max_tokens, self.tokens = max_tokens, 0
        self._pool: dict[int, Tensor] = {}  # by layer: [keys and values, heads, tokens, size]
        self._places: dict[tuple[int, int], dict[tuple[int, ...], Tensor]] = defaultdict(dict)
        """Each cached prompt's indices in the pool, looked up by its length and its last token."""

    def longest_prefix(self, prompt: Sequence[int]) -> Tensor:
        """The pool indices of the longest cached prefix. The last token is always computed."""
        for length in range(len(prompt) - 1, 0, -1):
            filed = self._places.get((length, prompt[length - 1]))
            if filed and (places := filed.get(tuple(prompt[:length]))) is not None:
                return places
        return _NOTHING

    def extended(self, layer: int, new: Tensor) -> Tensor:
        """A layer's pool with the new keys and values appended. `register` makes them reusable."""
        pool = torch.cat([self._pool[layer][:, :, : self.tokens], new], 2) if self.tokens else new
        if pool.shape[2] <= self._max_tokens:
            self._pool[layer] = pool
        return pool

    def register(
        self, prompts: Sequence[Sequence[int]], places: Sequence[Tensor], new: int
    ) -> None:
        if self.tokens + new <= self._max_tokens:
            self.tokens += new
            for prompt, own in zip(prompts, places, strict=True):
                self._places[len(prompt), prompt[-1]][tuple(prompt)] = own

    def drop(self) -> bool:
        """Frees and disables the cache after running out of memory. False if it held nothing."""
        held, self._pool = bool(self._pool), {}
        self._max_tokens = self.tokens = 0
        self._places.clear()
        return held


class PromptRow(PackedRow):
    """Packed prompts. With a cache, their attention has queries only for the tokens not in it."""

    def __init__(
        self, prompts: Sequence[Sequence[int]], device: torch.device, cache: PrefixCache | None
    ) -> None:
        super().__init__([Group(prompt, ()) for prompt in prompts], device)
        self._prompts, self._cache, self._lengths = prompts, cache, list(map(len, prompts))
        self._known = [cache.longest_prefix(prompt) if cache else _NOTHING for prompt in prompts]
        self.counts = [n - len(known) for n, known in zip(self._lengths, self._known, strict=True)]
        """How many of each prompt's tokens are new."""

    @contextmanager
    def resumed(
        self, attention: PackedAttention
    ) -> Iterator[tuple[Tensor, Tensor, PackedAttention]]:
        """The new tokens' ids and positions, and `attention` extended to the cached keys too."""
        if not (cache := self._cache):
            yield self.ids, self.positions, attention
            return
        fresh = (cache.tokens + torch.arange(sum(self.counts))).split(self.counts)
        places = [torch.cat(parts) for parts in zip(self._known, fresh, strict=True)]
        in_pool = torch.cat(places).to(self.ids.device)

        def complete(layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            pool = cache.extended(layer.index, torch.stack([key, value]))
            return attention(layer, query, *pool[:, :, in_pool])

        yield self.ids[:, self._new], self.positions[:, self._new], complete
        cache.register(self._prompts, places, sum(self.counts))

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.counts == self._lengths:
            return super().__call__(layer, query, key, value)
        if varlen.has_kernel(layer, query):  # One launch for all, which takes a query for each key.
            whole = query.new_zeros(len(query), *key.shape[1:]).index_copy_(1, self._new, query)
            return super().__call__(layer, whole, key, value)[:, self._new]
        keys, values = (part.split(self._lengths, dim=1) for part in (key, value))
        parts = zip(query.split(self.counts, dim=1), keys, values, strict=True)
        return torch.cat([block for part in parts for block in self._causal(layer, *part)], dim=1)

    @cached_property
    def _new(self) -> Tensor:
        spans = zip(accumulate(self._lengths), self.counts, strict=True)
        return torch.cat([torch.arange(end - n, end) for end, n in spans]).to(self.ids.device)
