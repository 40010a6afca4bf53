"""Summing gradients over the processes during the backward pass, with torch's DDP."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.graph import get_gradient_edge
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


class GradientSum:
    """Sums the gradients of weights that every process holds whole, once an update.

    The gradients are views of DDP's buckets, so they are zeroed and never freed.
    """

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self._weights = weights
        self._ddp = DistributedDataParallel(
            _Weights(weights), init_sync=False, gradient_as_bucket_view=True
        )

        # DDP checks these annotations, which a torch without `distributed` could not evaluate.
        def add_up(_: None, bucket: distributed.GradBucket) -> Future[Tensor]:
            """DDP would average, but each loss is already divided by the whole update's size."""
            summed = distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
            return summed.then(lambda done: done.value()[0])

        self._ddp.register_comm_hook(None, add_up)
        self._awaited: set[int] = set()
        self.has_begun = False
        for index, weight in enumerate(weights):
            get_gradient_edge(weight).node.register_hook(partial(_arrived, self._awaited, index))
        # DDP rebuilds its buckets on the second sum, so both are made while memory is free.
        self.finish()
        self.finish()

    def begin(self) -> None:
        """The next backward pass is the update's last, and sends each bucket as it is filled."""
        self._ddp()
        self._awaited.update(range(len(self._weights)))
        self.has_begun = True

    def finish(self) -> None:
        """Reduce the buckets that are left: the last pass may skip weights, fail, or not run."""
        if not self.has_begun:
            self.begin()
        for weight in [self._weights[index] for index in sorted(self._awaited, reverse=True)]:
            torch.autograd.backward(weight, weight.new_zeros(()).expand_as(weight))
        self.has_begun = False


class _Weights(nn.Module):
    """The engines call a model's parts, so DDP gets only the weights, with an empty pass."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self) -> None:
        return


def _arrived(awaited: set[int], index: int, *_: Any) -> None:
    awaited.discard(index)
