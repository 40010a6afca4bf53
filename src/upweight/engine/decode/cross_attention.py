"""An encoder-decoder's attention, with one copy of a prompt's keys for all its answers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from upweight.engine.kernels.attention import Layer, additive, attend

SHARED = "upweight_seq2seq"


class Readers:
    """Which prompt each of the decoder's rows reads. A prompt's rows stand together."""

    def __init__(self, owners: Tensor, prompt_mask: Tensor, dtype: torch.dtype) -> None:
        self._owners = owners
        places = torch.arange(len(owners), device=owners.device)
        self._slots = places - torch.searchsorted(owners, owners)
        self._most = 1 if owners.is_meta else int(self._slots.max()) + 1
        self._mask = additive(prompt_mask, dtype)[:, None, None]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Queries are [rows, heads, tokens, size], and keys [prompts, heads, tokens, size]."""
        _, heads, tokens, size = query.shape
        grid = query.new_zeros(len(key), heads, self._most, tokens, size)
        grid[self._owners, :, self._slots] = query
        output = attend(layer, grid.flatten(2, 3), key, value, self._mask)
        return output.view(grid.shape)[self._owners, :, self._slots]


def _shared_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    position_bias: Tensor | None = None,
    readers: Readers | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, None, None)
    if readers and not module.is_causal:
        output = readers(layer, query, key, value)
    else:
        terms = [term for term in (attention_mask, position_bias) if term is not None]
        mask = sum(terms[1:], terms[0]) if terms else query.new_zeros(1, key.shape[2])
        output = attend(layer, query, key, value, mask)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(SHARED, _shared_attention)
AttentionMaskInterface.register(SHARED, eager_mask)
