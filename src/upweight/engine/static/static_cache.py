"""A decoding cache of fixed shape, with a slot for each row, and a step's attention over it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from upweight.engine.kernels.attention import (
    AttentionParams,
    additive_mask,
    attend,
)
from upweight.engine.kernels.varlen import agrees, flash_attention, has_kernel
from upweight.engine.packing import PackedRow, Watcher

_ALIGNMENT = 16  # CUDA's attention copies a mask whose rows are not aligned.


class StaticCache:
    """Keys and values by layer, as [slots, heads, width, size]. They never move in memory."""

    def __init__(self, slots: int, tokens: int) -> None:
        self.width = tokens + -tokens % _ALIGNMENT
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.uses_kernel: dict[int, bool] = {}
        self._slots = slots

    def filling(self, row: PackedRow, slots: Sequence[Sequence[int]]) -> Watcher:
        """Copies each of the row's prompts into all its `slots`, during the pass over them."""
        copies = [
            np.stack([np.full_like(places, slot), np.arange(len(places)), places])
            for places, own in zip(row.places, slots, strict=True)
            for slot in own
        ]
        device = row.ids.device
        slot, position, source = torch.from_numpy(np.concatenate(copies, axis=1)).to(device)

        def fill(layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> None:
            for store, new in ((self.keys, key), (self.values, value)):
                if layer.index not in store:
                    shape = self._slots, len(new), self.width, new.shape[2]
                    store[layer.index] = new.new_zeros(shape)
                store[layer.index][slot, :, position] = new.transpose(0, 1)[source]
            heads = len(query), len(key), query.shape[2]
            self.uses_kernel[layer.index] = has_kernel(layer, query) and _kernel_agrees(
                device, query.dtype, heads, layer.window is not None
            )

        return fill

    def keep(self, slots: Tensor) -> None:
        """Move these slots to the front, and stop using the others."""
        for store in (self.keys, self.values):
            for index, cached in store.items():
                store[index] = cached[: len(slots)].copy_(cached[slots])


class StepAttention:
    """One step's attention: each slot caches a token at `index`, and reads up to its `position`."""

    def __init__(self, cache: StaticCache, index: Tensor, positions: Tensor) -> None:
        self._cache, self._index, self._positions = cache, index, positions
        self._slots = torch.arange(len(index), device=index.device)
        self._masks: dict[int | None, Tensor] = {}
        self._spans: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.keys[layer.index], self._cache.values[layer.index]
        keys[self._slots, :, self._index] = key.transpose(0, 1)
        values[self._slots, :, self._index] = value.transpose(0, 1)
        stacked = query.transpose(0, 1).unflatten(1, (len(key), -1))
        run = self.by_kernel if self._cache.uses_kernel[layer.index] else self.by_mask
        return run(layer, stacked, keys, values).flatten(1, 2).transpose(0, 1)

    def by_mask(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Queries are [slots, key heads, the query heads of each, size]."""
        if layer.window not in self._masks:
            columns = torch.arange(self._cache.width, device=key.device)
            age = self._positions[:, None, None, None] - columns
            visible = (age >= 0) & (age < (layer.window or self._cache.width))
            self._masks[layer.window] = additive_mask(visible, query.dtype)
        return attend(layer, query, key, value, self._masks[layer.window])

    def by_kernel(
        self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """The flash kernel reads only the keys in use. To it, each key head is a sequence."""
        slots, heads, width, size = key.shape
        if heads not in self._spans:
            starts = torch.arange(slots * heads + 1, dtype=torch.int32, device=key.device)
            used = (self._positions + 1).int()[:, None].repeat(1, heads).flatten()
            self._spans[heads] = starts, starts * width, used
        query_starts, key_starts, used = self._spans[heads]
        output = flash_attention(
            query.flatten(0, 1).contiguous(),
            key.view(-1, 1, size),
            value.view(-1, 1, size),
            query_starts,
            key_starts,
            1,
            width,
            layer,
            used,
        )
        return output.unflatten(0, (slots, heads))


@cache
def _kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], has_window: bool
) -> bool:
    """The kernel has paths of its own for one query, and for long rows, so try it on those."""
    (queries, keys, size), generator = heads, torch.Generator().manual_seed(0)
    positions = torch.tensor([0, 7, 300, 1023], device=device)
    attention = StepAttention(StaticCache(4, 1024), positions, positions)
    shapes = ((4, keys, rows, size) for rows in (queries // keys, 1024, 1024))
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    layer = AttentionParams(0, 2 * size**-0.5, 4 if has_window else None, None)
    return agrees(lambda: attention.by_kernel(layer, *inputs), attention.by_mask(layer, *inputs))
