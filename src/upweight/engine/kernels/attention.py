"""Attention over packed rows, plugged into transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from upweight.engine.kernels.devices import kernels_for

PACKED = "upweight"
_MOST_KEY_COPIES = 12
_MOST_HALF_SUMS = 48

Result = TypeVar("Result")


@dataclass(frozen=True)
class AttentionParams:
    """What differs from one attention layer to another."""

    index: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """A score for each query head, which takes a share of the softmax and has no value."""

    @property
    def is_plain_softmax(self) -> bool:
        """Whether fused attention kernels can compute it."""
        return self.softcap is None and self.sinks is None


class PackedAttention(Protocol):
    """Attention over a packed row, which knows what each of its tokens may attend to."""

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[heads, tokens, size] in, with fewer key and value heads; the same shape out."""


class Span(NamedTuple):
    """Consecutive queries of a packed row, which are the last tokens of one sequence."""

    queries: int
    places: np.ndarray
    """Where that whole sequence lies among the keys."""


def rereads_much(spans: Sequence[Span]) -> bool:
    """Whether their copies of shared keys would take about as much memory as their activations."""
    return sum(len(span.places) - _MOST_KEY_COPIES * span.queries for span in spans) > 0


def recomputed(attention: Callable[..., Result], *inputs: Tensor) -> Result:
    """Saves only its inputs for the backward pass, which runs it again."""
    if not torch.is_grad_enabled():
        return attention(*inputs)
    return checkpoint(attention, *inputs, use_reentrant=False, preserve_rng_state=False)


def to_share(keys: Tensor, spans: Sequence[Span]) -> Tensor:
    """In fp32 if many spans add to their gradient, since half precision would lose the last."""
    return keys.float() if keys.requires_grad and len(spans) > _MOST_HALF_SUMS else keys


def attend(
    layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """Attention under an additive mask, on [heads, rows, size] or a batch of such.

    Query heads that share a key head come stacked as rows, so keys are never copied: head after
    head, or in a batch token after token.
    """
    matmul_keys = kernels_for(key.device).matmul_attention_keys
    is_small = query.dim() == 4 and query.shape[2] * key.shape[2] <= matmul_keys**2
    if layer.softcap is not None:
        scores = torch.tanh(query @ key.mT * (layer.scale / layer.softcap)) * layer.softcap + mask
    elif layer.sinks is not None or is_small:
        scores = (query * layer.scale @ key.mT).add_(mask)
    elif query.dim() == 4:
        return scaled_dot_product_attention(query, key, value, mask.to(query), scale=layer.scale)
    elif matmul_keys:
        scores = torch.baddbmm(mask, query, key.mT, alpha=layer.scale)
    else:
        inputs = query[None], key[None], value[None]
        return scaled_dot_product_attention(*inputs, attn_mask=mask, scale=layer.scale)[0]
    weights = scores.softmax(-1) if layer.sinks is None else _with_sinks(scores, layer.sinks)
    return weights.to(value.dtype) @ value


def _with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """The softmax of each row with its head's sink, which is then left out."""
    sinks = sinks.to(scores.dtype).view(scores.shape[-3], -1)
    tokens = scores.shape[-2] // sinks.shape[1]
    by_row = sinks.repeat(1, tokens) if scores.dim() == 4 else sinks.repeat_interleave(tokens, 1)
    column = by_row.expand(scores.shape[:-1])[..., None]
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


@contextmanager
def attention_as(implementation: str, config: Any) -> Iterator[None]:
    """Switch attention for one pass. Between passes the model stays a plain transformers one."""
    previous = config._attn_implementation_internal
    config._attn_implementation_internal = implementation
    try:
        yield
    finally:
        config._attn_implementation_internal = previous


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_attention: PackedAttention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = AttentionParams(module.layer_idx, scaling, sliding_window, softcap, s_aux)
    output = packed_attention(layer, query[0].to(value.dtype), key[0].to(value.dtype), value[0])
    return output.transpose(0, 1)[None], None


AttentionInterface.register(PACKED, _packed_attention)
