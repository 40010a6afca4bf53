"""A packed row's attention in one call of torch's variable-length flash kernel, on CUDA."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from upweight.engine.kernels.attention import (
    AttentionParams,
    Span,
    recomputed,
    rereads_much,
    to_share,
)
from upweight.engine.kernels.devices import kernels_for
from upweight.engine.kernels.fusion import attempt
from upweight.engine.kernels.transfer import upload


def has_kernel(layer: AttentionParams, query: Tensor) -> bool:
    size = query.shape[2]
    return (
        kernels_for(query.device).flash_attention
        and query.dtype in (torch.bfloat16, torch.float16)
        and layer.is_plain_softmax
        and size % 8 == 0
        and size <= 256
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest_query: int,
    longest_key: int,
    layer: AttentionParams,
    used_keys: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal attention on [tokens, heads, size], and its log-sum-exp as [heads, tokens].

    A sequence's last query is at its last key.
    This is the operator behind torch's `varlen_attn`, which in 2.11 does not pass `used_keys` on.
    """
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, query_starts, key_starts, longest_query, longest_key),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=layer.scale,
        window_size_left=layer.window - 1 if layer.window else -1,
        window_size_right=0,
        seqused_k=used_keys,
    )[:2]


def agrees(kernel: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether a call of the kernel gives the result of plain attention."""
    what = "the variable-length attention kernel"
    return bool(attempt(what, lambda: torch.allclose(kernel(), expected, atol=0.05) or None))


class VarlenAttention:
    """Treats each span as a sequence, with a copy of the keys that it shares with others."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        queries, keys = [span.queries for span in spans], [len(span.places) for span in spans]
        places = torch.from_numpy(np.concatenate([span.places for span in spans]))
        self._places, *self._starts = upload([places, _offsets(queries), _offsets(keys)], device)
        self._longest = max(queries), max(keys)
        self._spans, self._is_recomputed = spans, rereads_much(spans)

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        def run(query: Tensor, *shared: Tensor) -> Tensor:
            by_token = (to_share(part.transpose(0, 1), self._spans) for part in shared)
            keys, values = (part[self._places].to(query.dtype) for part in by_token)
            queries, (query_starts, key_starts) = query.transpose(0, 1).contiguous(), self._starts
            return flash_attention(
                queries, keys, values, query_starts, key_starts, *self._longest, layer
            )[0]

        inputs = query, key, value
        return (recomputed(run, *inputs) if self._is_recomputed else run(*inputs)).transpose(0, 1)


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32)
