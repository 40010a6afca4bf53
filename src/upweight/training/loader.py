"""What the loop trains on: a loader's updates, through a learner's forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from torch.nn import Parameter

from upweight.data.records import Group
from upweight.data.splits import HeldOut
from upweight.engine.hardware import Hardware
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.batch import Batch, Term
from upweight.losses.records import Loss, LossFunction
from upweight.training.schedule import Schedule


@dataclass(frozen=True)
class Update:
    """The work of one optimizer update."""

    items: Sequence[Any]
    """What the learner takes. Each has a `group`."""
    examples: int
    """How many were drawn, with those that were left out for having no gradient."""
    metrics: Mapping[str, float | str] = field(default_factory=dict)
    on_policy: bool = True
    """Whether the weights are still those of the rollout's start."""
    mismatched_kl: float = 0.0
    skipped: Sequence[Any] = ()
    """Items whose loss and gradient are zero. They count only in the divisors and the metrics."""
    samples: Sequence[Output] = ()
    """All that was sampled and scored, to be shown. Only a rollout's first update has any."""
    idle: Collection[Term] = ()
    """The terms that have nothing to teach, such as a reference that the policy still equals."""

    @cached_property
    def tokens(self) -> int:
        return sum(sum(item.group.loss_mask) for item in (*self.items, *self.skipped))


class Learner(Protocol):
    """The model that is trained: a policy, or a reward model."""

    model: Any
    hardware: Hardware

    def parameters(self) -> dict[str, Parameter]: ...

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]: ...

    def loss(self, items: Sequence[Any], update: Update, loss: LossFunction) -> Loss:
        """One forward pass over some of the update's items, and the method's loss on it.

        Skipped items come without gradients, and need no pass if their metrics are known without.
        """

    def pinned_steps(self) -> set[int]:
        """Steps whose saved weights are still needed."""

    def save(self, folder: Path) -> None: ...


class Loader(ABC):
    """A source at work in one run: it makes each update's items."""

    learner: Learner
    schedule: Schedule
    """Planned once `prepare` has run, and perhaps again later."""
    advantage_stats: AdvantageStats | None = None
    is_unmoved = True
    """Whether the model has its starting weights. The loop keeps this up to date."""

    @abstractmethod
    def update(self, step: int) -> Update:
        """The update after `step` earlier ones. If it raises, the loader's state is unchanged."""

    def prepare(self, step: int) -> None:
        """Do the work that precedes training, whether it starts at 0 or resumes at `step`."""
        return

    def after_update(self, metrics: Mapping[str, float]) -> None:
        """See the metrics of the update just made."""
        return

    def after_new_best(self, step: int, score: float) -> None:
        """The weights of `step` are saved, and are the best so far. If it raises, no change."""
        return

    def measure(self, split: HeldOut, loss: LossFunction) -> Measured:
        """The method's own metrics on held-out data. None of them is a reward."""
        return Measured()

    def state(self) -> dict[str, Any]:
        """What a resumed run needs beyond the weights, as tensors and JSON values."""
        return {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        return

    def close(self) -> None:
        """Wait for any background work. It is called after a failure too."""
        return


def mean_loss(loss: LossFunction, batch: Batch, examples: int) -> float:
    """The loss of a held-out batch, averaged as in training."""
    found = loss(batch)
    return found.total.item() / (int(batch.mask.sum()) if found.per == "token" else examples)
