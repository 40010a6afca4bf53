"""Fused kernels that stand in for unfused code, once they have given its numbers."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from upweight.engine.kernels.devices import kernels_for

_RECOMPILE_LIMIT = 32
"""Training, scoring and decoding differ in strides and precision, and each is compiled anew."""

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def attempt(what: str, checked: Callable[[], Result | None]) -> Result | None:
    """Tries a fast path, and logs why if it cannot be used.

    `checked` runs it, and returns None if its numbers differ from those of the plain code.
    """
    try:
        if (result := checked()) is not None:
            return result
        problem = "it gives other numbers"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and kernels have many ways to be missing or broken.
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
    log.info("Not using %s, which is faster: %s", what, problem)
    return None


def fuses(x: Tensor) -> bool:
    """Whether to use fused kernels. Not while torch.compile traces the model, and fuses itself."""
    return kernels_for(x.device).compiler is not None and not torch.compiler.is_compiling()


class Fusion:
    """Calls `fused` on devices that fuse, and `unfused` elsewhere or once `fused` has failed.

    Both take a tensor first, and return a tensor or a tuple of them. Only `unfused` may overwrite
    its arguments. What is compiled gets no gradient, so it belongs inside an autograd function.
    """

    def __init__(
        self,
        name: str,
        unfused: Callable[..., Any],
        fused: Callable[..., Any] | None = None,
        compiles: bool = True,
    ) -> None:
        self._name, self._unfused, self._fused = name, unfused, fused or unfused
        self._compiles = compiles
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._checked: set[Hashable] = set()
        self._has_failed = False

    def __call__(self, *args: Any) -> Any:
        if not self._has_failed and fuses(args[0]):
            what = f"the fused {self._name}"
            result = attempt(what, lambda: self._run(args) if self._agrees(args) else None)
            if result is not None:
                return result
            self._has_failed = True
        return self._unfused(*args)

    def _run(self, args: Sequence[Any]) -> Any:
        if not self._compiles:
            return self._fused(*args)
        backend = kernels_for(args[0].device).compiler
        assert backend
        if backend not in self._compiled:
            self._compiled[backend] = torch.compile(self._fused, backend=backend, fullgraph=True)
        config = torch._dynamo.config  # Each thread may have its own.
        config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
        return self._compiled[backend](*_detached(args))

    def _agrees(self, args: Sequence[Any]) -> bool:
        """Compares fused with unfused, on the first call with each device and set of dtypes."""
        kind = args[0].device, torch.is_grad_enabled(), *map(_kind, args)
        if kind in self._checked:
            return True
        # Hidden from activation checkpointing, whose second pass will not repeat this.
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            found = _tensors(self._run(_detached(args)))
            copies = (one.clone() if isinstance(one, Tensor) else one for one in _detached(args))
            expected = _tensors(self._unfused(*copies))
        # Zeros, and the overflows that float16 training begins with, can prove nothing.
        if not all(one.isfinite().all() for one in expected) or not any(map(torch.any, expected)):
            return True
        self._checked.add(kind)
        return all(_is_close(*pair) for pair in zip(found, expected, strict=True))


def _kind(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype
    return argument if isinstance(argument, bool | str) else type(argument).__name__


def _detached(args: Sequence[Any]) -> list[Any]:
    return [one.detach() if isinstance(one, Tensor) else one for one in args]


def _tensors(result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [one.detach() for one in (result if isinstance(result, tuple) else [result])]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """A fused kernel rounds once, where unfused code rounds at every step."""
    tolerance = max(4 * torch.finfo(found.dtype).eps, 1e-3)
    return found.shape == expected.shape and bool(
        (found.float() - expected.float()).norm() <= tolerance * expected.float().norm()
    )
