"""A packed row's attention span by span, on any device and for any kind of attention."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from upweight.engine.kernels.attention import (
    AttentionParams,
    Span,
    additive_mask,
    attend,
    recomputed,
    rereads_much,
    to_share,
)
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.kernels.split_flash import SplitFlash, joined

_QUERY_BLOCK = 192


class LoopedAttention:
    """Keys are cut into pieces at every fork, so that each span joins whole pieces."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        runs = [np.split(path, np.flatnonzero(np.diff(path) != 1) + 1) for _, path in spans]
        ends = [[(int(run[0]), int(run[-1]) + 1) for run in own] for own in runs]
        cuts = sorted({0, *(cut for own in ends for pair in own for cut in pair)})
        piece_at = {cut: piece for piece, cut in enumerate(cuts)}
        self._sizes = [end - start for start, end in pairwise(cuts)]
        self._pieces = [
            [piece for start, end in own for piece in range(piece_at[start], piece_at[end])]
            for own in ends
        ]
        self._masks: dict[tuple[int, int, int | None, int], Tensor] = {}

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.split([span.queries for span in self._spans], dim=1)
        keys, values = (to_share(x, self._spans).split(self._sizes, dim=1) for x in (key, value))
        matmul_keys, outputs = kernels_for(key.device).matmul_attention_keys, []
        for span, own, pieces in zip(self._spans, queries, self._pieces, strict=True):
            seen = [part[piece] for part in (keys, values) for piece in pieces]
            # Past this many keys, saved weights would take more memory than the rest of the layer.
            is_long = len(span.places) > matmul_keys
            suits_flash = is_long and layer.window is None and layer.is_plain_softmax
            # The plain kernel needs a query for each key, and a few empty ones cost little.
            if suits_flash and 4 * span.queries >= 3 * len(span.places):
                outputs.append(_by_flash(layer, own, *seen))
            elif suits_flash and key.is_cpu:
                outputs.append(SplitFlash.apply(layer.scale, own, *seen))
            elif (is_long and matmul_keys) or rereads_much([span]):
                outputs += recomputed(partial(self._by_blocks, layer), own, *seen)
            else:
                outputs += self._by_blocks(layer, own, *seen)
        # Joined token by token, which is the order that the output projection reads.
        return torch.cat([output.transpose(0, 1) for output in outputs]).transpose(0, 1)

    def _by_blocks(self, layer: AttentionParams, query: Tensor, *pieces: Tensor) -> list[Tensor]:
        """Blocks of queries skip most of the masked half of the scores, and of a window's past."""
        (key, value), outputs = joined(pieces, query.dtype), []
        end = key.shape[1] - query.shape[1]
        for block in query.split(_QUERY_BLOCK, dim=1):
            end += block.shape[1]
            stacked = block.reshape(len(key), -1, block.shape[2])
            start = max(0, end - block.shape[1] - layer.window + 1) if layer.window else 0
            mask = self._mask(block, end - start, layer.window, len(query) // len(key))
            is_whole = end - start == key.shape[1]
            seen = (key, value) if is_whole else (key[:, start:end], value[:, start:end])
            outputs.append(attend(layer, stacked, *seen, mask).reshape(block.shape))
        return outputs

    def _mask(self, block: Tensor, keys: int, window: int | None, repeats: int) -> Tensor:
        if (kind := (block.shape[1], keys, window, repeats)) not in self._masks:
            indices = torch.arange(keys, device=block.device)
            distance = indices[-block.shape[1] :, None] - indices
            visible = (distance >= 0) & (distance < (window or keys))
            self._masks[kind] = additive_mask(visible, block.dtype).repeat(repeats, 1)
        return self._masks[kind]


def _by_flash(layer: AttentionParams, query: Tensor, *pieces: Tensor) -> Tensor:
    key, value = joined(pieces, query.dtype)
    missing = key.shape[1] - query.shape[1]
    inputs = pad(query, (0, 0, missing, 0))[None], key[None], value[None]
    output = scaled_dot_product_attention(
        *inputs, is_causal=True, scale=layer.scale, enable_gqa=len(query) != len(key)
    )
    return output[0, :, missing:]
