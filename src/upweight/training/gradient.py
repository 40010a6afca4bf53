"""The gradient of one update, from all its micro-batches in all processes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from upweight.engine.batching import bundle_of, distinct_tokens
from upweight.engine.hardware import Hardware
from upweight.engine.trunks import Trunks
from upweight.losses.records import Loss, LossFunction, Mean
from upweight.models.passes import Batches, within_memory
from upweight.runtime import processes
from upweight.training.loader import Learner, Update
from upweight.training.weights import TrainedWeights


def accumulate(
    learner: Learner,
    update: Update,
    loss_function: LossFunction,
    weights: TrainedWeights,
    scaler: torch.GradScaler,
    seed: int,
) -> dict[str, float]:
    """Leave the update's scaled gradient in `weights`. Returns its loss and the loss's metrics."""
    items, hardware = _own_items(update.items), learner.hardware
    gradient_sum = weights.gradient_sum

    def begin_sum() -> None:
        # Not under FSDP, whose collectives could interleave with DDP's in any order.
        if gradient_sum and not hardware.sharded:
            gradient_sum.begin()

    def passes(batches: Batches, fillers: int = 0) -> dict[str, Mean] | None:
        """None if memory ran out while gradients were being summed, so that all must repeat."""
        if gradient_sum and gradient_sum.has_begun:
            return None
        torch.manual_seed(hash((seed, processes.rank())))  # for dropout
        weights.release_gradients()
        summed = Loss(torch.zeros((), device=hardware.device))
        with _trunks(hardware, items, batches) as trunks:
            for batch in batches:
                loss = learner.loss([items[index] for index in batch], update, loss_function)
                share = loss.total / (update.tokens if loss.per == "token" else update.examples)
                # The sum overlaps the update's last backward pass, which may be a trunk's.
                begin = begin_sum if batch is batches[-1] else lambda: None
                if not trunks.awaits_backward:
                    begin()
                scaler.scale(share).backward()
                trunks.advance(before_last=begin)
                summed += Loss(share.detach(), loss.metrics)
        for _ in range(fillers):
            (learner.loss(update.items[:1], update, loss_function).total * 0).backward()
        return _read(summed)

    def plan() -> Batches:
        return learner.micro_batches([item.group for item in items])

    def own_share() -> dict[str, Mean] | None:
        try:
            return within_memory(hardware, plan, passes)
        finally:  # Also after an error, or the other processes would wait for it.
            if gradient_sum:
                gradient_sum.finish()

    # The scaler starts on its first use, which a process without items would otherwise not make.
    scaler.scale(torch.zeros((), device=hardware.device))
    if hardware.sharded:
        # Every pass needs all the shards, so each process makes as many as the busiest.
        own = len(plan())
        filled = partial(passes, fillers=max(processes.gather(own)) - own)
        by_process = processes.gather(within_memory(hardware, plan, filled))
        if gradient_sum:
            gradient_sum.finish()
    else:
        while None in (by_process := processes.each(own_share)):
            pass
    weights.collect_gradients()
    return _pooled([*filter(None, by_process), *_skipped_metrics(learner, update, loss_function)])


def _trunks(hardware: Hardware, items: Sequence[Any], batches: Batches) -> Trunks:
    groups = [[items[index].group for index in batch] for batch in batches]
    return Trunks(hardware, groups, backward=True)


def _own_items(items: Sequence[Any]) -> Sequence[Any]:
    if processes.count() == 1:
        return items
    shares = processes.divide([item.group for item in items], bundle_of, distinct_tokens)
    return [items[index] for index in shares[processes.rank()]]


@torch.no_grad()
def _skipped_metrics(
    learner: Learner, update: Update, loss_function: LossFunction
) -> list[dict[str, Mean]]:
    """The loss's metrics on the skipped items, one entry for each process."""
    if not update.skipped:
        return []
    items, hardware = _own_items(update.skipped), learner.hardware

    def passes(batches: Batches) -> dict[str, Mean]:
        summed = Loss(torch.zeros((), device=hardware.device))
        with _trunks(hardware, items, batches) as trunks:
            for batch in batches:
                summed += learner.loss([items[index] for index in batch], update, loss_function)
                trunks.advance()
        return _read(summed)

    plan = partial(learner.micro_batches, [item.group for item in items])
    return processes.each(lambda: within_memory(hardware, plan, passes))


def _read(loss: Loss) -> dict[str, Mean]:
    """The loss and its metrics as floats, in one read from the device."""
    parts = [part for mean in loss.metrics.values() for part in (mean.total, mean.count)]
    tensors = [loss.total, *(part.float() for part in parts if isinstance(part, torch.Tensor))]
    read = iter(torch.stack(tensors).tolist())
    total, numbers = next(read), [next(read) if isinstance(p, torch.Tensor) else p for p in parts]
    means = map(Mean, numbers[0::2], numbers[1::2])
    return {"loss": Mean(total), **dict(zip(loss.metrics, means, strict=True))}


def _pooled(by_process: Sequence[dict[str, Mean]]) -> dict[str, float]:
    names = dict.fromkeys(name for means in by_process for name in means)
    pooled = {
        name: sum((means.get(name, Mean()) for means in by_process), Mean()) for name in names
    }
    return {name: mean.value for name, mean in pooled.items()} | {
        "loss": float(pooled["loss"].total)
    }
