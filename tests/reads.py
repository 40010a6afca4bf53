"""Counting how often the host would wait for a device."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

_READS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal", "allclose"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
}


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in _READS or (name in ("__getitem__", "__setitem__") and _has_mask(args[1])):
            self.counts[name] += 1
        return func(*args, **kwargs or {})


def _has_mask(index):
    parts = index if isinstance(index, tuple) else [index]
    return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in parts)
