"""The trained weights as one process holds them: whole copies, or shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from upweight.runtime import processes
from upweight.runtime.shards import Stored, as_shard_of, is_sharded, local, part_of
from upweight.runtime.stored_shards import StoredShards
from upweight.training.reduction import GradientSum


class TrainedWeights:
    """The optimizer sees only `parts`. What is stored knows its place in the whole, so a
    checkpoint does not depend on how many processes wrote it.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self.parts = {
            name: Parameter(local(weight)) if is_sharded(weight) else weight
            for name, weight in parameters.items()
        }
        self._owners = {part: parameters[name] for name, part in self.parts.items()}
        copies = [weight for weight in parameters.values() if not is_sharded(weight)]
        self.gradient_sum = GradientSum(copies) if copies and processes.count() > 1 else None
        """Sums the gradients of unsharded weights. FSDP sums those of shards."""

    def collect_gradients(self) -> None:
        """Hand the gradients to the optimizer's `parts`."""
        for part, weight in self._owners.items():
            if weight.grad is None:  # With several processes it would be zero, so match that.
                weight.grad = torch.zeros_like(weight)
            if is_sharded(weight):
                part.grad = local(weight.grad)

    @contextmanager
    def adding_gradients(self) -> Iterator[None]:
        """The gradient that the block collects is added to the present one."""
        parts: list[Any] = list(self.parts.values())
        earlier = [part.grad.clone() for part in parts]
        yield
        for part, gradient in zip(parts, earlier, strict=True):
            part.grad += gradient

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
            if self.gradient_sum and weight.grad is not None and not is_sharded(weight):
                weight.grad.zero_()
            else:
                part.grad = weight.grad = None

    def stored(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._parameters.items()}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Stored]) -> None:
        for name, weight in self._parameters.items():
            self.parts[name].copy_(part_of(stored[name], weight))

    def stored_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._converted(optimizer, optimizer.state_dict(), as_shard_of)

    def load_state(self, optimizer: torch.optim.Optimizer, stored: Mapping[str, Any]) -> None:
        optimizer.load_state_dict(self._converted(optimizer, stored, part_of))

    def _converted(
        self, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], convert: Any
    ) -> dict[str, Any]:
        """An optimizer's state, with `convert` applied to each moment that is or was sharded."""
        parts: Any = [part for group in optimizer.param_groups for part in group["params"]]
        states = {index: dict(state) for index, state in saved["state"].items()}
        for index, state in states.items():
            weight = self._owners[parts[index]]
            for key, value in state.items():
                is_moment = isinstance(value, Tensor) and value.dim()
                if isinstance(value, StoredShards) or (is_moment and is_sharded(weight)):
                    state[key] = convert(value, weight)
        return {**saved, "state": states}
