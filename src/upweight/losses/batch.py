"""What every loss is given."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from upweight.errors import UserError
from upweight.losses.numerics import masked

if TYPE_CHECKING:
    from torch import Tensor

Term = Literal["reference", "teacher", "critic"]
"""What can give a loss a gradient where no token has an advantage."""


class Values(NamedTuple):
    """A critic's estimates of the return, and their targets."""

    current: Tensor
    old: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Batch:
    """A micro-batch of completions after the forward pass.

    Tensors are [completions, tokens] and zero outside `mask`, unless marked. Only `logprobs`,
    the KLs, `entropy` and the current values carry gradients.
    """

    logprobs: Tensor
    mask: Tensor
    """The loss mask: false at padding, and at tokens that are only context."""
    advantages: Tensor
    """Each token's advantage or reward, as the source defines it. 1 if it weighs nothing."""
    old_logprobs: Tensor
    """The policy's when the rollout began. For logged completions, `logprobs` detached."""
    sampled_logprobs: Tensor | None = None
    """The generator's own, for rollouts."""
    reference_logprobs: Tensor | None = None
    kl: Tensor | None = None
    """The exact KL from the reference, with --kl-estimator full."""
    entropy: Tensor | None = None
    """With an --entropy-weight."""
    teacher_kl: Tensor | None = None
    """The exact KL from a local --teacher."""
    teacher_logprobs: Tensor | None = None
    """In its place, from a teacher on a server."""
    values: Values | None = None
    sentences: Tensor | None = None
    """The number of each token's sentence, for logs. All 0 unless sentences were scored."""
    rewards: Tensor | None = None  # [completions]
    labels: Tensor | None = None  # [completions]: true for one that is marked as good
    group_sizes: Sequence[int] = ()
    """The completions in each pair or ranking, which stand together, best first."""
    mismatched_kl: float = 0.0
    """With labels: the update's mean log-ratio on completions of other prompts."""
    max_tokens: int = 0
    """The limit on a completion's length."""

    @property
    def lengths(self) -> Tensor:
        """[completions]: the trained tokens of each, and at least 1."""
        return self.mask.sum(-1).clamp(min=1)

    @property
    def log_ratios(self) -> Tensor:
        """log π - log π_ref."""
        if self.reference_logprobs is None:
            raise UserError("This loss reads the reference. Give its source reference=True.")
        return masked(self.logprobs, self.mask) - masked(
            self.reference_logprobs.detach(), self.mask
        )

    def sum(self, values: Tensor) -> Tensor:
        """[completions]: the sum over each one's trained tokens."""
        return masked(values, self.mask).sum(-1)

    def mean(self, values: Tensor) -> Tensor:
        """[completions]: the mean over each one's trained tokens."""
        return self.sum(values) / self.lengths

    def pairs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A value for each completion, as those of the chosen ones and of the rejected ones."""
        if set(self.group_sizes) != {2}:
            raise UserError("This loss compares two answers. Give it the source Pairs().")
        return values[0::2], values[1::2]

    def without_noise(self, idle: Collection[Term]) -> Batch:
        """With a gradient of exactly 0 from these terms, in place of their rounding errors."""
        batch, own = self, self.logprobs.detach()
        if "reference" in idle and self.reference_logprobs is not None:
            batch = replace(batch, reference_logprobs=own)
        if "reference" in idle and self.kl is not None:
            batch = replace(batch, kl=0 * self.kl)
        if "teacher" in idle and self.teacher_logprobs is not None:
            batch = replace(batch, teacher_logprobs=own)
        if "teacher" in idle and self.teacher_kl is not None:
            batch = replace(batch, teacher_kl=0 * self.teacher_kl)
        if "critic" in idle and self.values:
            current = self.values.current
            batch = replace(batch, values=Values(current, current.detach(), current.detach()))
        return batch


@dataclass(frozen=True)
class ScoreBatch:
    """A reward model's outputs, for rankings (each best first) or for answers with targets."""

    scores: Tensor  # [answers]
    group_sizes: Sequence[int]
    targets: Tensor | None
