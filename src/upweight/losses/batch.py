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

    Every source gives these:
        logprobs: The policy's log-prob of each token.
        mask: The loss mask: false at padding, and at tokens that are only context.
        advantages: Each token's advantage or reward, as the source defines it. 1 for a source
            that weighs nothing, such as `Pairs`.
        old_logprobs: The policy's when the rollout began. For logged completions, and on a
            rollout's first update, `logprobs` detached.
        group_sizes: The completions in each pair or ranking, which stand together, best first.
            Otherwise all 1.
        mismatched_kl: With `Labels`, the update's mean log-ratio on completions of other prompts.
            Otherwise 0.
        max_tokens: The limit on a completion's length.

    These are None, except as said:
        reference_logprobs: The reference's. From `Labels`, from any source with `reference=True`,
            and from `Logs` and `Rollouts` given a --kl-weight above 0.
        rewards: [completions]. From `Logs`, on the run's scale; from `Pairs`, the data's scores,
            or else 1 and 0; from `Rollouts`, the total less any --truncation-penalty.
        labels: [completions], true for a good one. From `Labels`, and from `Pairs` for the chosen.
        sentences: The number of each token's sentence, all 0 unless sentences were scored. From
            `Logs`.
        sampled_logprobs: The generator's own. From `Rollouts`.
        values: The critic's `current` and `old` estimates, and the `returns`. From
            `Rollouts("gae")`.
        entropy: The policy's at each token, given an --entropy-weight above 0.
        kl: The exact KL from the reference, in place of `reference_logprobs`. From
            `Logs(exact_kl=True)`, given a --kl-weight above 0 and --kl-estimator full.
        teacher_kl: The exact KL from a local --teacher. From `Rollouts(teacher=True)`.
        teacher_logprobs: In its place, from a teacher on a server.

    A method takes --kl-weight or --entropy-weight if its settings have that field. On held-out
    data the loss gets neither `kl` nor `entropy`.
    """

    logprobs: Tensor
    mask: Tensor
    advantages: Tensor
    old_logprobs: Tensor
    sampled_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    kl: Tensor | None = None
    entropy: Tensor | None = None
    teacher_kl: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    values: Values | None = None
    sentences: Tensor | None = None
    rewards: Tensor | None = None
    labels: Tensor | None = None
    group_sizes: Sequence[int] = ()
    mismatched_kl: float = 0.0
    max_tokens: int = 0

    @property
    def lengths(self) -> Tensor:
        """[completions]: the trained tokens of each, and at least 1."""
        return self.mask.sum(-1).clamp(min=1)

    @property
    def log_ratios(self) -> Tensor:
        """log π - log π_ref. An error where `reference_logprobs` is None."""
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
