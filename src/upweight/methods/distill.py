"""On-policy distillation (Agarwal et al., 2023): the student samples, and a teacher marks it.

loss = teacher_weight · KL(π ‖ π_teacher) at each sampled position  +  GRPO's, given a reward
"""

from pydantic import PositiveFloat

from upweight.losses.batch import Batch
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.policy_gradient import old_log_ratios
from upweight.losses.records import Loss, Mean
from upweight.methods.grpo import grpo_loss
from upweight.methods.method import Method
from upweight.settings.losses import PolicyGradientSettings
from upweight.sources.online.source import Rollouts


class DistillSettings(PolicyGradientSettings):
    """How the teacher weighs against a reward."""

    teacher_weight: PositiveFloat = 1.0
    """The weight of the KL to the teacher, beside a reward's loss."""


def distill_loss(batch: Batch, settings: DistillSettings) -> Loss:
    """Summed over tokens. Without a reward every advantage is 0."""
    if (kl := batch.teacher_kl) is None:
        # From the sampled token alone. Its mean, and its gradient's, are the exact KL's.
        assert batch.teacher_logprobs is not None
        log_ratios = masked(batch.logprobs.detach() - batch.teacher_logprobs, batch.mask)
        kl = bounded_exp(old_log_ratios(batch)) * log_ratios
    metrics = {"teacher_kl": Mean.of(kl, batch.mask)}
    imitation = Loss(settings.teacher_weight * batch.sum(kl).sum(), metrics, per="token")
    return grpo_loss(batch, settings) + imitation


DISTILL = Method(
    "distill",
    Rollouts(teacher=True),
    distill_loss,
    DistillSettings,
    {"clip": 0.2, "kl_weight": 0.0, "samples": 4},
)
