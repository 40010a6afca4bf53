"""An encoder-decoder's attention, with one copy of a prompt's keys for all its completions."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from upweight.engine.kernels.attention import AttentionParams, additive_mask, attend

SHARED = "upweight_seq2seq"


class SharedCrossAttention:
    """Cross-attention in which several decoder rows, which must be adjacent, read one prompt."""

    def __init__(self, prompt_of_row: Tensor, prompt_mask: Tensor, dtype: torch.dtype) -> None:
        self._prompt_of_row = prompt_of_row
        indices = torch.arange(len(prompt_of_row), device=prompt_of_row.device)
        self._slots = indices - torch.searchsorted(prompt_of_row, prompt_of_row)
        self._max_rows = 1 if prompt_of_row.is_meta else int(self._slots.max()) + 1
        self._mask = additive_mask(prompt_mask, dtype)[:, None, None]

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Queries are [rows, heads, tokens, size], and keys [prompts, heads, tokens, size]."""
        _, heads, tokens, size = query.shape
        grid = query.new_zeros(len(key), heads, self._max_rows, tokens, size)
        grid[self._prompt_of_row, :, self._slots] = query
        output = attend(layer, grid.flatten(2, 3), key, value, self._mask)
        return output.view(grid.shape)[self._prompt_of_row, :, self._slots]


def _shared_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    position_bias: Tensor | None = None,
    cross_attention: SharedCrossAttention | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = AttentionParams(module.layer_idx, scaling, None, None)
    if cross_attention and not module.is_causal:
        output = cross_attention(layer, query, key, value)
    else:
        biases = [bias for bias in (attention_mask, position_bias) if bias is not None]
        mask = sum(biases[1:], biases[0]) if biases else query.new_zeros(1, key.shape[2])
        output = attend(layer, query, key, value, mask)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(SHARED, _shared_attention)
AttentionMaskInterface.register(SHARED, eager_mask)
