"""What the loop needs from a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch.nn import Parameter

from upweight.losses.records import Loss
from upweight.models.hardware import Hardware

Item = TypeVar("Item")


@dataclass(frozen=True)
class Update(Generic[Item]):
    """The work of one optimizer update."""

    items: Sequence[Item]
    denominator: float
    """What the summed loss is divided by, counted over the whole update."""
    figures: Mapping[str, float | str] = field(default_factory=dict)


class Trainable(ABC, Generic[Item]):
    hardware: Hardware
    total_steps: int
    """Known once `prepare` has run. A method may change it later."""
    eval_every: int

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]: ...

    @abstractmethod
    def update(self, step: int) -> Update[Item]:
        """The update after `step` earlier ones. If it raises, the method's state is unchanged."""

    @abstractmethod
    def shares(self, items: Sequence[Item]) -> list[list[int]]:
        """The indices of the items that each process takes."""

    @abstractmethod
    def micro_batches(self, items: Sequence[Item]) -> list[list[int]]: ...

    @abstractmethod
    def loss(self, items: Sequence[Item]) -> Loss: ...

    def prepare(self, step: int) -> None:
        """Do the work that precedes training, whether it starts at 0 or resumes at `step`."""
        return

    def training(self) -> AbstractContextManager[None]:
        """Spans an update's backward passes too, since they may repeat the forward ones."""
        return nullcontext()

    def after_update(self, figures: Mapping[str, float]) -> None:
        """See the figures of the update just made."""
        return

    def after_new_best(self, step: int, merit: float) -> None:
        """The weights of `step` are saved, and have the best validation merit so far.

        If it raises, the method's state is unchanged.
        """
        return

    def pinned_steps(self) -> set[int]:
        """Steps whose saved weights are still needed."""
        return set()

    def state(self) -> dict[str, Any]:
        """What a resumed run needs beyond the weights, as tensors and JSON values."""
        return {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        return
