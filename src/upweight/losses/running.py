"""What online training carries from one rollout to the next. Their fields are all their state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class RunningMoments:
    """The mean and sample deviation of every value seen so far, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def update(self, values: Tensor | Sequence[float]) -> None:
        """Take in more values. Missing ones, which are not finite, are left out."""
        numbers = values.flatten().tolist() if isinstance(values, Tensor) else values
        for value in filter(math.isfinite, numbers):
            self.count += 1
            surprise = value - self.mean
            self.mean += surprise / self.count
            self.squared_deviations += surprise * (value - self.mean)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squared_deviations / max(self.count - 1, 1))

    def standardize(self, values: Tensor | Sequence[float]) -> Tensor:
        """Values stay as they are until two were seen, and are only centred until those differ."""
        tensor = torch.as_tensor(values, dtype=torch.float32)
        if self.count < 2:
            return tensor
        # A spread within fp32's rounding is no spread: dividing by it would magnify noise.
        varied = self.deviation > 1e-6 * abs(self.mean)
        return (tensor - self.mean) / (self.deviation if varied else 1.0)


@dataclass(slots=True)
class KLController:
    """The KL penalty's weight: fixed, or steered to a target KL (Ziegler et al., 2019)."""

    weight: float
    target: float | None = None
    horizon: int = 10_000

    def update(self, kl: float, answers: int) -> None:
        """Adapt to a rollout of this many answers, whose mean KL per answer was `kl`."""
        if self.target is None or math.isnan(kl):
            return
        excess = min(max(kl / self.target - 1, -0.2), 0.2)
        # Uncapped, a rollout far longer than the horizon could turn the weight negative.
        self.weight *= 1 + excess * min(answers / self.horizon, 1.0)
