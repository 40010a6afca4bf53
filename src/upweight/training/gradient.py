"""The gradient of one update, from all its micro-batches in all processes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from upweight.losses.records import Mean
from upweight.models.passes import Batches, within_memory
from upweight.runtime import processes
from upweight.training.method import Trainable, Update
from upweight.training.weights import TrainedWeights


@dataclass
class Tally:
    loss: float = 0.0
    means: dict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))

    def add(self, loss: float, means: dict[str, Mean]) -> None:
        self.loss += loss
        for name, mean in means.items():
            self.means[name] += mean


def accumulate(
    method: Trainable[Any],
    update: Update[Any],
    weights: TrainedWeights,
    scaler: torch.GradScaler,
    seed: int,
) -> Tally:
    """Leave the update's scaled gradient in `weights`."""
    items = update.items
    if processes.count() > 1:
        items = [items[index] for index in method.shares(items)[processes.rank()]]

    def passes(batches: Batches, fillers: int = 0) -> Tally:
        torch.manual_seed(hash((seed, processes.rank())))  # for dropout
        weights.release_gradients()
        tally = Tally()
        for batch in batches:
            loss = method.loss([items[index] for index in batch])
            share = loss.total / update.denominator
            scaler.scale(share).backward()
            tally.add(share.item(), loss.figures)
        for _ in range(fillers):
            (method.loss(update.items[:1]).total * 0).backward()
        return tally

    def plan() -> Batches:
        return method.micro_batches(items)

    # The scaler starts on its first use, which a process without items would otherwise not make.
    scaler.scale(torch.zeros((), device=method.hardware.device))
    with method.training():
        if method.hardware.sharded:
            # Every pass needs all the shards, so each process makes as many as the busiest.
            own = len(plan())
            filled = partial(passes, fillers=max(processes.gather(own)) - own)
            tallies = processes.gather(within_memory(method.hardware, plan, filled))
        else:
            tallies = processes.each(lambda: within_memory(method.hardware, plan, passes))
    weights.sum_gradients()
    return _summed(tallies)


def _summed(tallies: Sequence[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally.loss, tally.means)
    return total
