"""Matmuls outside autograd, through the fastest library that torch has for them."""

import platform

import torch
from torch import Tensor

from upweight.engine.kernels.devices import kernels_for

# Below this, setting up oneDNN for a new shape costs more than it saves.
_MIN_WEIGHTS = 2**16
_FEW_ROWS = 64
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def fast_linear(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    """x @ weight.T, plus `add_to`, which is overwritten with the result."""
    if weight.is_mkldnn or _beats_mkl(x, weight):
        result = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return result if add_to is None else add_to.add_(result)
    return x @ weight.T if add_to is None else add_to.addmm_(x, weight.T)


def _beats_mkl(x: Tensor, weight: Tensor) -> bool:
    """torch gives fp32 to MKL, which leaves AVX-512 unused on AMD, and is slow on few rows."""
    is_faster = _HAS_AVX512 or len(x) <= _FEW_ROWS
    return is_faster and weight.dtype == torch.float32 and suits_onednn(weight)


def suits_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and kernels_for(weight.device).onednn and weight.numel() >= _MIN_WEIGHTS


def can_prepack(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return _HAS_ONEDNN and dtype == torch.float32


def prepack(weight: Tensor, rows: int) -> Tensor:
    """A copy in oneDNN's own layout, which it would otherwise make anew for each matmul."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)
