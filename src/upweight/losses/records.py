"""What every loss returns. Both parts add up, so micro-batches never change a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from upweight.losses.numerics import masked

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Mean:
    """An average, kept as a sum and a count that stay on the device until they are logged."""

    total: Tensor | float = 0.0
    count: Tensor | float = 0.0

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> Mean:
        """The mean of all values, or of those where the mask is true."""
        if mask is None:
            return cls(values.detach().float().sum(), values.numel())
        return cls(masked(values.detach(), mask).sum(), mask.sum())

    def __add__(self, other: Mean) -> Mean:
        return Mean(self.total + other.total, self.count + other.count)

    @property
    def value(self) -> float:
        return float(self.total) / float(self.count) if self.count else math.nan


@dataclass(frozen=True, slots=True)
class Loss:
    """The loss of one micro-batch, and what to log about it."""

    total: Tensor
    """A sum, never a mean. The loop divides it by a count over the whole update."""
    metrics: Mapping[str, Mean] = field(default_factory=dict)
    """The loss's own terms are named loss/<term>."""
    per: Literal["example", "token"] = "example"
    """What that count is of: the source's completions, pairs or rankings, or the trained tokens."""

    def __add__(self, other: Loss) -> Loss:
        """Metrics that both have are pooled. The sum is averaged as the first term is."""
        metrics = dict(self.metrics)
        for name, mean in other.metrics.items():
            metrics[name] = metrics[name] + mean if name in metrics else mean
        return Loss(self.total + other.total, metrics, self.per)

    def with_metrics(self, more: Mapping[str, Mean]) -> Loss:
        return Loss(self.total, {**self.metrics, **more}, self.per)

    def __mul__(self, weight: float) -> Loss:
        return Loss(self.total * weight, self.metrics, self.per)


LossFunction = Callable[[Any], Loss]
"""A method's loss with its settings filled in: a function of the batch alone."""
