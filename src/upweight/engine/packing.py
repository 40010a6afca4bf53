"""A batch as one row without padding, in which each distinct prefix is computed once."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from upweight.engine import tree
from upweight.engine.kernels import varlen
from upweight.engine.kernels.attention import AttentionParams, Span
from upweight.engine.kernels.looped import LoopedAttention
from upweight.engine.kernels.transfer import upload
from upweight.engine.prefix_cache import Segment
from upweight.engine.tree import Tokens

Watcher = Callable[[AttentionParams, Tensor, Tensor, Tensor], None]

_NOWHERE = np.zeros(0, dtype=np.int64)
_first_addresses = count(step=2**32)


class PackedRow:
    """The tokens of some sequences that no earlier segment holds, and their attention.

    The row's *places* number the tokens that it borrows from those segments, and then its own.
    """

    def __init__(
        self,
        sequences: Sequence[Tokens],
        device: torch.device,
        past: Sequence[Segment] = (),
        computes_ends: bool = False,
    ) -> None:
        """With `computes_ends`, no sequence's last token is borrowed."""
        ordered = sorted(set(sequences))
        shared = list(map(tree.common_length, [b"", *ordered], ordered))
        cached = [
            path[n:] for path, n in zip(_known(ordered, past, computes_ends), shared, strict=True)
        ]
        self._borrowed = np.sort(np.concatenate(cached))
        self._paths: dict[Tokens, np.ndarray] = {}
        self._spans: list[Span] = []
        ids, positions, path, end = [], [], _NOWHERE, len(self._borrowed)
        for tokens, common, addresses in zip(ordered, shared, cached, strict=True):
            own = np.arange(common + len(addresses), tree.length(tokens))
            parts = path[:common], self._borrowed.searchsorted(addresses), end + np.arange(len(own))
            self._paths[tokens] = path = np.concatenate(parts)
            if len(own):
                self._spans.append(Span(len(own), path))
            ids.append(tree.ids_of(tokens)[own])
            positions.append(own)
            end += len(own)
        self.places = [self._paths[tokens] for tokens in sequences]
        """For each sequence as it was given, the place of each of its tokens."""
        self.size = end - len(self._borrowed)
        lent = _lent(past, self._borrowed)
        arrays = np.concatenate(ids)[None], np.concatenate(positions)[None], *lent.values()
        on_host = [torch.from_numpy(one).long() for one in arrays]
        self.ids, self.positions, *indices = upload(on_host, device)
        self._lenders = dict(zip(lent, indices, strict=True))
        self.watcher: Watcher | None = None
        """Is shown each layer's queries, and its keys and values by place."""
        self._kept: dict[int, Tensor] | None = None
        self._only: Tokens | None = None

    def keep(self, only: Tokens | None = None) -> None:
        """Have the next pass keep its keys and values, for `segment`.

        With `only`, it keeps that whole sequence, in a segment that needs no other.
        """
        self._kept, self._only = {}, only
        if only:
            [self._only_places] = upload([torch.from_numpy(self._paths[only])], self.ids.device)

    def segment(self, outputs: Sequence[Tensor] = ()) -> Segment:
        assert self._kept is not None
        keys, self._kept = self._kept, None
        size = tree.length(self._only) if self._only else self.size
        own = range(first := next(_first_addresses), first + size)
        addresses = np.arange(own.start, own.stop)
        if self._only:
            return Segment(own, {self._only: addresses}, keys)
        addresses = np.concatenate([self._borrowed, addresses])
        paths = {tokens: addresses[path] for tokens, path in self._paths.items()}
        return Segment(own, paths, keys, outputs)

    def by_place(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs of the borrowed tokens, each followed by the row's own, if it has any."""
        lent = [[one[at] for one in segment.outputs] for segment, at in self._lenders.items()]
        if not lent:
            return outputs
        return [torch.cat(parts) for parts in zip(*lent, *[outputs] * bool(outputs), strict=True)]

    def own(self, places: Sequence[int]) -> list[int]:
        """Where the row's own tokens at these places lie in `ids`."""
        return [place - len(self._borrowed) for place in places]

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._kept is not None and not self._only:
            self._kept[layer.index] = torch.stack([key, value])
        if self._lenders:
            lent = [s.keys[layer.index].index_select(2, at) for s, at in self._lenders.items()]
            keys, values = zip(*(part.to(key.dtype) for part in lent), strict=True)
            key, value = torch.cat([*keys, key], dim=1), torch.cat([*values, value], dim=1)
        if self._kept is not None and self._only:
            self._kept[layer.index] = torch.stack([key, value])[:, :, self._only_places]
        if self.watcher:
            self.watcher(layer, query, key, value)
        if varlen.has_kernel(layer, query):
            heads = len(query), len(key), query.shape[2]
            if _kernel_agrees(query.device, query.dtype, heads, layer.window is not None):
                return self.varlen_attention(layer, query, key, value)
        return self.looped_attention(layer, query, key, value)

    @cached_property
    def varlen_attention(self) -> varlen.VarlenAttention:
        return varlen.VarlenAttention(self._spans, self.ids.device)

    @cached_property
    def looped_attention(self) -> LoopedAttention:
        return LoopedAttention(self._spans)


def _known(
    sequences: Sequence[Tokens], past: Sequence[Segment], without_ends: bool
) -> list[np.ndarray]:
    """For each sequence, the addresses of its longest prefix that is already computed."""
    paths = {tokens: path for segment in past for tokens, path in segment.paths.items()}
    ordered, found = sorted(paths), []
    for tokens in sequences:
        common, other = tree.nearest(ordered, tokens)
        if without_ends and common == len(ids := tree.ids_of(tokens)):
            # An image, whose id is negative, is embedded whole.
            common = int(np.argmax(ids == ids[-1])) if ids[-1] < 0 else common - 1
        found.append(paths.get(other, _NOWHERE)[:common])
    return found


def _lent(past: Sequence[Segment], addresses: np.ndarray) -> dict[Segment, np.ndarray]:
    """Sorted addresses as indices into the segments that hold them."""
    found = {}
    for segment in sorted(past, key=lambda one: one.addresses.start):
        start, end = addresses.searchsorted([segment.addresses.start, segment.addresses.stop])
        if start < end:
            found[segment] = addresses[start:end] - segment.addresses.start
    return found


@cache
@torch.no_grad()
def _kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int], has_window: bool
) -> bool:
    """Builds of torch differ in their flash kernels, so first compare it with the plain loop."""
    sequences = [0] * 5 + [1] * 3, [0] * 5 + [2] * 2, [3] * 8
    row = PackedRow(list(map(tree.as_tokens, sequences)), device)
    (queries, keys, size), generator = heads, torch.Generator().manual_seed(0)
    shapes = ((number, row.size, size) for number in (queries, keys, keys))
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    layer = AttentionParams(0, size**-0.5, 4 if has_window else None, None)
    expected = row.looped_attention(layer, *inputs)
    return varlen.agrees(lambda: row.varlen_attention(layer, *inputs), expected)
