"""The trained weights as one process holds them: whole copies, or shards."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import Parameter
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from upweight.runtime import processes
from upweight.runtime.shards import is_sharded, joined, local, part_of

_BUCKET_WEIGHTS = 2**24


class TrainedWeights:
    """The optimizer sees only `parts`, and what is stored is always whole. So a checkpoint does
    not depend on how many processes wrote it.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self.parts = {
            name: Parameter(local(weight)) if is_sharded(weight) else weight
            for name, weight in parameters.items()
        }
        self._owners = {part: parameters[name] for name, part in self.parts.items()}

    def sum_gradients(self) -> None:
        """Over the processes. FSDP has done so for the shards."""
        copies = []
        for part, weight in self._owners.items():
            if weight.grad is None:  # An update without a gradient still moves the optimizer.
                weight.grad = torch.zeros_like(weight)
            if is_sharded(weight):
                part.grad = local(weight.grad)
            else:
                copies.append(weight.grad)
        if processes.count() > 1:
            for bucket in _buckets(copies):
                flat = torch.cat([gradient.flatten() for gradient in bucket])
                distributed.all_reduce(flat)
                sums = flat.split([gradient.numel() for gradient in bucket])
                for gradient, total in zip(bucket, sums, strict=True):
                    gradient.copy_(total.view_as(gradient))

    def clip_gradients(self, limit: float) -> float:
        """Returns the whole gradient's norm before clipping."""
        counted = [
            part.grad
            for part, weight in self._owners.items()
            if part.grad is not None and (is_sharded(weight) or processes.rank() == 0)
        ]
        norms = processes.gather(get_total_norm(counted).item())
        norm = torch.tensor(norms, dtype=torch.float64).norm().float()
        clip_grads_with_norm_(self.parts.values(), limit, norm)
        return norm.item()

    def release_gradients(self) -> None:
        for part, weight in self._owners.items():
            part.grad = weight.grad = None

    def stored(self) -> dict[str, Tensor]:
        return {name: joined(local(weight), weight) for name, weight in self._parameters.items()}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor]) -> None:
        for name, weight in self._parameters.items():
            self.parts[name].copy_(part_of(stored[name], weight))

    def stored_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._converted(optimizer, optimizer.state_dict(), joined)

    def load_state(self, optimizer: torch.optim.Optimizer, stored: Mapping[str, Any]) -> None:
        optimizer.load_state_dict(self._converted(optimizer, stored, part_of))

    def _converted(
        self, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], convert: Any
    ) -> dict[str, Any]:
        """An optimizer's state, with what it keeps for each sharded weight converted."""
        parts: Any = [part for group in optimizer.param_groups for part in group["params"]]
        states = {index: dict(state) for index, state in saved["state"].items()}
        for index, state in states.items():
            if is_sharded(weight := self._owners[parts[index]]):
                moments = (key for key, v in state.items() if isinstance(v, Tensor) and v.dim())
                state |= {key: convert(state[key], weight) for key in moments}
        return {**saved, "state": states}


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET_WEIGHTS:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
