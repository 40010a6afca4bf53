"""Rotary embeddings whose frequencies depend on a row's length: `longrope` and `dynamic`.

transformers gives a whole batch the frequencies of its longest row. Here each row gets its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def switch_length(config: Any) -> int | None:
    """The longest row that keeps the frequencies of short ones. None if every row does."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [one for one in parameters.values() if isinstance(one, dict)]
    lengths = []
    for one in by_layer_type or [parameters]:
        if one.get("rope_type") == "longrope":
            lengths.append(one["original_max_position_embeddings"])
        elif one.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths, default=None)


def scale_rope_by_row(model: nn.Module) -> None:
    for decoder in model.modules():
        rotary: Any = getattr(decoder, "rotary_emb", None)
        if switch := switch_length(getattr(rotary, "config", None)):
            rotary.forward = partial(_by_row, rotary, switch)
            decoder.register_forward_pre_hook(_with_positions, with_kwargs=True)


def _with_positions(_: nn.Module, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict]:
    """Puts padding at position 0, so that a row's last position gives its length."""
    mask = inputs.get("attention_mask")
    is_whole = inputs.get("position_ids") is None and inputs.get("past_key_values") is None
    if is_whole and isinstance(mask, Tensor) and mask.dim() == 2:
        inputs = inputs | {"position_ids": (mask.cumsum(-1) - 1) * mask}
    return args, inputs


def _by_row(
    rotary: Any, switch: int, x: Tensor, position_ids: Tensor, *args: Any, **kw: Any
) -> Any:
    def angles(positions: Tensor) -> Any:
        return type(rotary).forward(rotary, x, positions, *args, **kw)

    if position_ids.max() < switch:
        return angles(position_ids)
    rows = []
    for row in position_ids.split(1, dim=-2):
        rows.append(angles(row))
        angles(0 * row[..., :1])  # `dynamic` keeps a long row's frequencies until a short one.
    if isinstance(rows[0], Tensor):  # Llama 4 has complex numbers for cosine and sine.
        return torch.cat(rows, dim=-3)
    return tuple(torch.cat(parts, dim=-3) for parts in zip(*rows, strict=True))
