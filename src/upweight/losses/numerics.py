"""The guards that losses share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20.0


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """The values in fp32, and zero outside the mask. Multiplying by the mask would keep a NaN."""
    return values.float().where(mask, 0.0)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """exp, continued as a straight line above e^20: gradients stay finite and keep their sign."""
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp() * (1 + (log_ratio - _MAX_LOG_RATIO).relu())


def logsigmoid(logits: Tensor) -> Tensor:
    return -(-logits).logaddexp(logits.new_zeros(()))
