"""A CPU's flash attention for queries that follow a long past.

The kernel's causal mask needs a query for each key. So it runs twice, unmasked on the past and
causally on the queries' own keys, and the results are weighted by their log-sum-exps. Given the
joint result, its backward pass yields each part's gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class SplitFlash(torch.autograd.Function):
    """Takes [heads, tokens, size]: the queries, the pieces of the keys, and those of the values.

    Only the pieces are saved, so spans that share a past keep no copies of it.
    """

    @staticmethod
    def forward(ctx: Any, scale: float, query: Tensor, *pieces: Tensor) -> Tensor:
        results = [
            _forward(_like(query, key), key, value, 0.0, is_causal, scale=scale)
            for is_causal, key, value in _parts(query, pieces)
        ]
        past, own = (output.reshape(query.shape) for output, _ in results)
        totals = [total.reshape(*query.shape[:2], 1) for _, total in results]
        output = past.float().lerp(own.float(), (totals[1] - totals[0]).sigmoid()).to(query.dtype)
        ctx.save_for_backward(query, output, torch.logaddexp(*totals), *pieces)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, output, total, *pieces = ctx.saved_tensors
        found = []
        for is_causal, key, value in _parts(query, pieces):
            gradient, own, joint, totals = (
                _like(x, key) for x in (grad_outputs[0], query, output, total)
            )
            inputs = gradient, own, key, value, joint, totals[..., 0]
            found.append(_backward(*inputs, 0.0, is_causal, scale=ctx.scale))
        (past_query, *past), (own_query, *owns) = found
        heads, sizes = len(pieces[0]), [piece.shape[1] for piece in pieces[: len(pieces) // 2]]
        keys, values = (
            torch.cat([before[0], own[0].unflatten(0, (heads, -1)).sum(1)], 1).split(sizes, 1)
            for before, own in zip(past, owns, strict=True)
        )
        return None, past_query.reshape(query.shape) + own_query[0], *keys, *values


def joined(pieces: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The keys, from the first half of the pieces, and the values."""
    halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    return [(half[0] if len(half) == 1 else torch.cat([*half], 1)).to(dtype) for half in halves]


def _parts(query: Tensor, pieces: Sequence[Tensor]) -> list[tuple[bool, Tensor, Tensor]]:
    """The past, and the queries' own keys once for each query head, as batches of one."""
    (key, value), count = joined(pieces, query.dtype), query.shape[1]
    own = (x[:, -count:].repeat_interleave(len(query) // len(key), 0)[None] for x in (key, value))
    return [(False, key[None, :, :-count], value[None, :, :-count]), (True, next(own), next(own))]


def _like(rows: Tensor, key: Tensor) -> Tensor:
    """With the query heads of one key head stacked as rows."""
    return rows.contiguous().view(1, key.shape[1], -1, rows.shape[2])
