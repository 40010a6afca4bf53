"""What every loss returns. Both parts add up, so micro-batches never change a result."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Mean:
    """An average that is kept as a sum and a count."""

    total: float = 0.0
    count: float = 0.0

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> Self:
        """The mean of all values, or of those where the mask is true."""
        chosen = values.detach() if mask is None else values.detach()[mask]
        return cls(chosen.float().sum().item(), chosen.numel())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total, self.count + other.count)

    @property
    def value(self) -> float:
        return self.total / self.count if self.count else math.nan


@dataclass(frozen=True, slots=True)
class Loss:
    total: Tensor
    """A sum over answers, tokens or pairs. The loop divides it by the whole update's count."""
    figures: dict[str, Mean]
    """What to log. The loss's own terms are named loss/<term>."""


def summed(losses: Iterable[Loss]) -> Loss:
    """The sum of one or more losses that have the same figures."""
    first, *others = losses
    return Loss(
        sum((loss.total for loss in others), first.total),
        {
            name: sum((loss.figures[name] for loss in others), mean)
            for name, mean in first.figures.items()
        },
    )
