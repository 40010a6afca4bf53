"""Matrix products outside autograd, through the fastest library that torch has for them."""

import platform

import torch
from torch import Tensor

# Below this, setting up oneDNN for a new shape costs more than it saves.
_FEWEST_WEIGHTS = 2**16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def product(x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T, plus `onto`, which is used up."""
    # torch gives fp32 to MKL, which runs at half the speed on AMD processors.
    if weight.is_mkldnn or (weight.dtype == torch.float32 and suits_onednn(weight)):
        result = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return result if onto is None else onto.add_(result)
    return x @ weight.T if onto is None else onto.addmm_(x, weight.T)


def suits_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.device.type == "cpu" and weight.numel() >= _FEWEST_WEIGHTS


def can_pack(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return _HAS_ONEDNN and dtype == torch.float32


def packed(weight: Tensor, rows: int) -> Tensor:
    """A copy in oneDNN's own layout, which it would otherwise make anew for each product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)
