"""A step captured as a CUDA graph, so that all its operators start with one launch."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from upweight.engine.kernels.fusion import attempt

Step = Callable[[], None]
Capture = Callable[[Step, torch.device], Step]
"""Records a step, and returns what replays it. It may run the step once meanwhile."""

_CHECKED_STEPS = 2  # The second shows whether a value was frozen into the graph.


class CheckedCapture:
    """Captures steps, and compares each graph with its step. It gives up after one failure."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.has_failed = False

    def __call__(self, step: Step, state: Sequence[Tensor]) -> Step:
        """The graph's replay, or else `step`. The `state` that they change is left as it was."""
        if self.has_failed:
            return step
        expected = _trial(step, state)

        def checked() -> Step | None:
            with _restored(state):
                replay = self._capture(step, state[0].device)
            return replay if all(map(_agree, _trial(replay, state), expected)) else None

        replay = attempt("a CUDA graph", checked)
        self.has_failed = replay is None
        return replay or step


def capture_on_cuda(step: Step, device: torch.device) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    torch.cuda.synchronize(device)
    try:
        # `graph` alone would stay on its stream after a failed capture.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            with _refusing_syncs():
                step()
            # Other threads, such as NCCL's watchdog, may go on using the device.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    finally:
        torch.cuda.synchronize(device)
    return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Turns a host sync into a Python error, before it can break a capture inside CUDA.

    The mode holds for the whole process, so it only warns, and other threads' syncs are let pass.
    """
    previous, thread = torch.cuda.get_sync_debug_mode(), threading.get_ident()

    def refuse(message: Warning | str, *details: Any) -> None:
        if "called a synchronizing" not in str(message):
            show(message, *details)
        elif threading.get_ident() == thread:
            raise RuntimeError(str(message))

    show = warnings.showwarning
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = refuse  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)


def _trial(step: Step, state: Sequence[Tensor]) -> list[Tensor]:
    """The state after a few trial steps. Later steps overwrite the trial's KV entries."""
    with _restored(state):
        for _ in range(_CHECKED_STEPS):
            step()
        return [tensor.clone() for tensor in state]


@contextmanager
def _restored(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    return torch.allclose(actual, expected, rtol=0, atol=1e-3, equal_nan=True)
