"""Watches any side through torch's own hooks, so that all are measured by one rule.

The clock runs from the first forward pass to the last optimizer step. Loading, tokenizing and
saving fall outside it; a reference pass falls inside, wherever a side makes it. A row with
warm-up updates starts the clock after them, so that compiling falls outside it too.
"""

import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from work import Result, Task

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


class _Finished(BaseException):
    """Leaves a trainer after its last update, before it spends time on saving."""


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter:
    """Times one run, and checks that it did the work that was asked."""

    def __init__(self, task: Task, on_start: Callable[[], object]) -> None:
        self._task = task
        self._on_start = on_start
        self._began = 0.0
        self._losses: list[list[Tensor]] = [[]]
        self._trained_weights = 0
        self.sampled_tokens = 0
        """Each side adds to this."""
        self.loss_scales: Sequence[float] = [1.0] * task.updates
        """A side that averages its loss in another way says here how to convert it."""

    def measure(self, run: Callable[[], None]) -> Result:
        with self._watching(), suppress(_Finished):
            run()
        seconds, task = now() - self._began, self._task
        done = len(self._losses) - 1, self.sampled_tokens
        if done != (asked := (task.updates, task.sampled_tokens)):
            raise RuntimeError(f"Made {done} updates and sampled tokens, in place of {asked}.")
        scaled = zip(self._losses[:-1], self.loss_scales, strict=True)
        losses = [scale * sum(part.item() for part in parts) for parts, scale in scaled]
        return Result(seconds, _peak_bytes(), losses, self._trained_weights, ended_at=time.time())

    @contextmanager
    def _watching(self) -> Iterator[None]:
        backward = torch.autograd.backward

        def recording_backward(loss: Any, *args: Any, **options: Any) -> None:
            if isinstance(loss, Tensor) and loss.dim() == 0:
                self._losses[-1].append(loss.detach())
            backward(loss, *args, **options)

        def start(module: torch.nn.Module, _: object) -> None:
            if all(weight.is_meta for weight in module.parameters()):
                return  # A memory estimate traces a model without weights, before any is loaded.
            first_pass.remove()
            if not self._task.warmup:
                self._start()

        with (
            register_module_forward_pre_hook(start) as first_pass,
            register_optimizer_step_post_hook(self._after_update),
            patch.object(torch.autograd, "backward", recording_backward),
        ):
            yield

    def _start(self) -> None:
        self._on_start()
        self._began = now()

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if len(self._losses) == self._task.warmup:
            self._start()
        self._losses.append([])
        if len(self._losses) > self._task.updates:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            self._trained_weights = sum(w.numel() for w in weights if w.requires_grad)
            raise _Finished


def _peak_bytes() -> int:
    """Of the whole run, loading included."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # There, getrusage would count the memory of the parent too.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
