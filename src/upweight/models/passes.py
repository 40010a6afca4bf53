"""Forward passes that are shared among the processes, and shrink when memory runs out."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import nn

from upweight.data.records import Group
from upweight.engine.batching import bundle_of, distinct_tokens
from upweight.engine.hardware import Hardware
from upweight.engine.trunks import Trunks
from upweight.errors import OutOfStep, UserError
from upweight.runtime import processes
from upweight.runtime.shards import kept_gathered, taking_turns

Item = TypeVar("Item")
Result = TypeVar("Result")
Batches = Sequence[Sequence[int]]

_OOM_MESSAGES = ("can't allocate memory", "not enough memory", "out of memory")

log = logging.getLogger(__name__)


def in_batches(
    hardware: Hardware,
    items: Sequence[Item],
    group_of: Callable[[Item], Group],
    compute: Callable[[list[Item]], Sequence[Result]],
    plan: Callable[[list[Item]], Batches],
    in_step: bool = False,
    shrink: Callable[[], bool] = lambda: False,
    sampled_tokens: int = 0,
) -> list[Result]:
    """A result for each item. Each process computes its share, cut into batches by `plan`.

    With `in_step`, sharded processes make each call together, so that it may swap their weights.
    `sampled_tokens` is what an item costs beyond its group.
    """
    peers = processes.world()

    def compute_share(own: list[Item]) -> list[Result]:
        found: dict[int, Result] = {}

        def compute_missing(batches: Batches) -> None:
            missing = [left for batch in batches if (left := [i for i in batch if i not in found])]
            with Trunks(hardware, [[group_of(own[i]) for i in it] for it in missing]) as trunks:
                for batch in missing:
                    found.update(zip(batch, compute([own[i] for i in batch]), strict=True))
                    trunks.advance()

        within_memory(hardware, lambda: plan(own), compute_missing, shrink)
        return [found[index] for index in range(len(own))]

    def compute_in_step(own: list[Item]) -> list[Result]:
        calls = len(plan(own))
        for _ in range(max(processes.gather(calls, peers)) - calls):
            compute([items[0]])
        return compute_share(own)

    def cost(some: list[Item]) -> int:
        return distinct_tokens(list(map(group_of, some))) + sampled_tokens * len(some)

    work: Callable[[list[Item]], list[Result]] = compute_share
    if hardware.sharded:
        work = compute_in_step if in_step else taking_turns(compute_share)
    return processes.spread(items, work, lambda item: bundle_of(group_of(item)), cost)


def gathered_once(model: nn.Module, hardware: Hardware) -> AbstractContextManager[None]:
    """Keeps a sharded model gathered over many small passes, such as the steps of decoding."""
    if not hardware.sharded:
        return nullcontext()
    return kept_gathered(model, hardware.dtype, hardware.free_memory)


def within_memory(
    hardware: Hardware,
    plan: Callable[[], Batches],
    work: Callable[[Batches], Result],
    shrink: Callable[[], bool] = lambda: False,
) -> Result:
    """`work(plan())`. Whenever memory runs out it starts again, with half the tokens a pass.

    `shrink` is tried first, for work with a budget of its own. It returns whether it cut that.
    """
    batches = plan()
    while True:
        try:
            return work(batches)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            if hardware.sharded:  # The others are in the middle of this pass too.
                raise OutOfStep(
                    "Out of memory, which a sharded run cannot retry by itself. Go on with "
                    f"--resume --micro-batch-tokens {max(hardware.micro_batch_tokens // 2, 1)}."
                ) from error
        gc.collect()  # Not in the handler, where the traceback still holds the pass's tensors.
        batches = plan() if shrink() else _halved(hardware, plan, batches)


def _halved(hardware: Hardware, plan: Callable[[], Batches], failed: Batches) -> Batches:
    while hardware.micro_batch_tokens > 1:
        hardware.micro_batch_tokens //= 2
        if (batches := plan()) != failed:
            message = "Out of memory. Going on with --micro-batch-tokens %d."
            log.warning(message, hardware.micro_batch_tokens)
            return batches
    raise UserError(
        "Out of memory, even with one example a pass. Try --activation-checkpointing, "
        "--quantize nf4, or lower --max-prompt-tokens and --max-completion-tokens."
    )


def _is_out_of_memory(error: Exception) -> bool:
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or any(message in str(error).lower() for message in _OOM_MESSAGES)
