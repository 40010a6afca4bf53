"""The FLOPs of a run's matrix products, and the rate at which this machine can do them."""

import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from meter import DEVICE, ON_GPU, now
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0} | dict.fromkeys(
    ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv", "addmv_"), 1
)
_SKIPPED = ("mm", "bmm", "addmm")
_LINEAR = ("_linear_pointwise", "mkldnn_linear", "_mkl_linear", "gemm_4bit", "gemv_4bit")
_COMPOSITE = ("linear", "matmul", "einsum", "scaled_dot_product_attention")
_LIKE_A_PRODUCT = re.compile(r"mm(_|$)|gem[mv]|matmul|linear|attention|attn|convolution")
_SHAPES = ((1536, 576, 1536), (1536, 1536, 576), (2048, 2048, 2048))


class Tally:
    def __init__(self) -> None:
        self.flops = 0
        self.uncounted: set[str] = set()


class _Counter(TorchDispatchMode):
    """Unlike torch's own counter, it knows the CPU's kernels and the in-place products.

    The commonest products return zeros instead of running: the work depends only on shapes.
    Attention counts in full, masked or not.
    """

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, tally = operator.overloadpacket.__name__, kwargs or {}, self._tally
        if name in _COMPOSITE:  # In inference mode these arrive whole.
            with self:
                return operator.decompose(*args, **kwargs)
        if name in _LEFT_FACTOR:
            left, right = args[_LEFT_FACTOR[name] :][:2]
            tally.flops += 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
            if name in _SKIPPED and operator._overloadname == "default":
                return left.new_zeros(*left.shape[:-1], right.shape[-1])
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        if name in _LINEAR:
            tally.flops += 2 * args[0].numel() * result.shape[-1]
        elif name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward:][:2]
            tally.flops += (10 if is_backward else 4) * query.numel() * key.shape[-2]
        elif _LIKE_A_PRODUCT.search(name) and "reorder" not in name:
            tally.uncounted.add(name)
        return result


@contextmanager
def counting() -> Iterator[Tally]:
    """Also in new threads, where continuous batching does its work."""
    tally, run = Tally(), threading.Thread.run

    def counted_run(thread: threading.Thread) -> None:
        with _Counter(tally):
            run(thread)

    with _Counter(tally), patch.object(threading.Thread, "run", counted_run):
        yield tally


def matmul_rate(dtype: str) -> float:
    """FLOP/s of the fastest of a few shapes, through each library that torch has for them."""
    products: list[Callable[..., object]] = [linear]
    if not ON_GPU and torch.backends.mkldnn.is_available() and dtype == "float32":
        products.append(lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""))
    shapes = [(8192, 8192, 8192)] if ON_GPU else _SHAPES
    rates = []
    for rows, inner, columns in shapes:
        x, weight = (
            torch.randn(size, inner, device=DEVICE, dtype=getattr(torch, dtype))
            for size in (rows, columns)
        )
        for product in products:
            product(x, weight)
            began, repeats = now(), 0
            while (seconds := now() - began) < 0.3:
                product(x, weight)
                repeats += 1
            rates.append(repeats * 2 * math.prod((rows, inner, columns)) / seconds)
    return max(rates)
