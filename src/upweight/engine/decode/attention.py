"""One decoding step's attention over the paged cache."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from upweight.engine.decode.cache import Layout, PagedCache
from upweight.engine.kernels.attention import AttentionParams, additive_mask
from upweight.engine.kernels.varlen import agrees, flash_attention, has_kernel


class StepAttention:
    """Each slot caches a token at its position, and reads all before it."""

    def __init__(
        self, cache: PagedCache, positions: Tensor, going: Tensor, active: Tensor | None = None
    ) -> None:
        """Only the `active` slots have a query, or else all."""
        self._cache, self._positions, self._going, self._active = cache, positions, going, active
        self._slots = torch.arange(len(going), device=going.device) if active is None else active
        self._columns = (positions - cache.cuts[:, 2])[self._slots]
        self._masks: dict[int | None, Tensor] = {}
        self._spans: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pages = self._cache.pages[layer.index]
        for own, new in zip(pages[-1], (key, value), strict=True):
            own[:, self._slots, self._columns] = new
        grid = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        if self._active is not None:
            empty = grid.new_zeros(len(grid), len(self._going), *grid.shape[2:])
            grid = empty.index_copy_(1, self._active, grid)
        heads = len(query), len(key), query.shape[2]
        has_flash = has_kernel(layer, query) and _kernel_agrees(
            query.device, query.dtype, heads, layer.window is not None
        )
        run = self.by_kernel if has_flash else self.by_products
        output = run(layer, grid.contiguous(), pages).transpose(0, 1)
        output = output if self._active is None else output.index_select(0, self._active)
        return output.flatten(1, 2).transpose(0, 1)

    def by_products(
        self,
        layer: AttentionParams,
        query: Tensor,
        pages: Sequence[Tensor],
        rest: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Queries are [key heads, slots, the query heads of each, size].

        `rest` is the output on further keys and its log-sum-exp, which count as one more key.
        """

        def by_page(rows: Tensor, level: Tensor) -> Tensor:
            return rows.reshape(level.shape[1] * level.shape[2], -1, rows.shape[3])

        # A GPU's scores are fp32, as they are in the kernel that it trains with.
        scaled, widths = (
            query * layer.scale if query.is_cpu else query,
            [level.shape[3] for level in pages],
        )
        products = (_scores(by_page(scaled, level), level[0].flatten(0, 1).mT) for level in pages)
        scores = _joined([one.view(*query.shape[:3], -1) for one in products])
        scores = scores if query.is_cpu else scores.mul_(layer.scale)
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        columns = [scores.add_(self._mask(layer.window, scores.dtype)[..., : sum(widths)])]
        if layer.sinks is not None:
            sinks = layer.sinks.to(scores.dtype).view(len(query), 1, -1, 1)
            columns.append(sinks.expand(*query.shape[:3], 1))
        if rest:
            columns.append(rest[1])
        weights = _joined(columns).softmax(-1).to(query.dtype)
        *parts, last = weights.split([*widths, len(columns) - 1], dim=-1)
        output = (last * rest[0]) if rest else None
        for part, level in zip(parts, pages, strict=True):
            factors = by_page(part, level), level[1].flatten(0, 1)
            total = (
                torch.bmm(*factors) if output is None else by_page(output, level).baddbmm_(*factors)
            )
            output = total.view(query.shape)
        assert output is not None
        return output

    def by_kernel(self, layer: AttentionParams, query: Tensor, pages: Sequence[Tensor]) -> Tensor:
        """The flash kernel reads the keys in use of each slot's own page, each head by itself."""
        *shared, (key, value) = pages
        heads, slots, width, size = key.shape
        if heads not in self._spans:
            starts = torch.arange(heads * slots + 1, dtype=torch.int32, device=key.device)
            used = (self._positions - self._cache.cuts[:, 2]) * self._going + 1
            self._spans[heads] = starts, starts * width, used.int().repeat(heads)
        *spans, used = self._spans[heads]
        inputs = query.flatten(0, 1), key.view(-1, 1, size), value.view(-1, 1, size)
        output, total = flash_attention(*inputs, spans[0], spans[1], 1, width, layer, used)
        if not shared:
            return output.view(query.shape)
        rest = output.view(query.shape), total.T.reshape(*query.shape[:3], 1)
        return self.by_products(layer, query, shared, rest)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            visible = self._cache.visible(self._positions, window)
            self._masks[window] = additive_mask(visible, dtype)[:, None]
        return self._masks[window]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.is_cpu or queries.is_meta or queries.dtype == torch.float32:
        return queries @ keys
    with torch.autocast(queries.device.type, enabled=False):
        if queries.is_cuda:
            return torch.bmm(queries, keys, out_dtype=torch.float32)
        return queries.float() @ keys.float()


def _joined(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat([*columns], dim=-1)


@cache
def _kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], has_window: bool
) -> bool:
    """The kernel has paths of its own for one query, and for long rows, so try it on those."""
    (queries, keys, size), generator = heads, torch.Generator().manual_seed(0)
    cuts = np.array([[0, 0, 6, 6]] * 2)
    paged = PagedCache(Layout(cuts), 2, 2, 1024, device)
    paged.reserve(1024)
    paged.cuts.copy_(torch.from_numpy(cuts[0]))
    positions = torch.tensor([6, 13, 306, 1029], device=device)
    shapes = (keys, 4, queries // keys, size), (2, keys, 2, 6, size), (2, keys, 4, 1024, size)
    query, *pages = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    layer = AttentionParams(0, size**-0.5, 4 if has_window else None, None)
    attention = StepAttention(paged, positions, positions > 0)
    expected = attention.by_products(layer, query, pages)
    return agrees(lambda: attention.by_kernel(layer, query, pages), expected)
