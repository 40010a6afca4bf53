"""The guards that losses share."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

ROUNDING = 5e-7
"""The share of a reward that may be rounding: a few units in the last place of fp32."""
_MAX_LOG_RATIO = 20.0


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """The values in fp32, and zero outside the mask. Multiplying by the mask would keep a NaN."""
    return values.float().where(mask, 0.0)


def differ(rewards: Collection[float]) -> bool:
    """By more than their rounding, also where they are sums that should be 0."""
    low, high = min(rewards, default=0.0), max(rewards, default=0.0)
    return not math.isclose(low, high, rel_tol=ROUNDING, abs_tol=1e-12)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """exp, continued as a straight line above e^20: gradients stay finite and keep their sign."""
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp() * (1 + (log_ratio - _MAX_LOG_RATIO).relu())


def logsigmoid(logits: Tensor) -> Tensor:
    return -(-logits).logaddexp(logits.new_zeros(()))
