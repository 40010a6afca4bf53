"""Telling a difference between two models from the rounding of their forward passes.

Adam takes a full step however small the gradient, so one that is only rounding could ruin a model
that is already right. A reference or a teacher therefore counts as equal to the policy within about
0.0001 nats a token in float32, 0.01 in float16, and 0.09 in bfloat16 or on a server.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from upweight.models.policy import Policy
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner

_OTHER_KERNELS = 6
"""How many times further apart two copies of a model can be than two batchings of one."""


def token_error(dtype: torch.dtype) -> float:
    """By how many nats another batching may move a token's log-prob."""
    return max(2 * torch.finfo(dtype).eps, 2e-5)


def answer_errors(lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """The same for the sum over each answer's tokens, whose errors are independent."""
    return token_error(dtype) * lengths.sqrt()


@torch.no_grad()
def equals_reference(
    learner: PolicyLearner, items: Sequence[Experience], temperature: float = 1.0
) -> bool:
    """Asked only before the policy has changed, so only a separate --reference can differ."""
    if learner.reference.step is not None:
        return True
    with learner.reference.active() as reference:
        theirs = reference.host_logprobs([one.group for one in items], temperature)
    return _agrees(learner.policy, items, theirs, temperature, learner.hardware.dtype)


@torch.no_grad()
def equals_teacher(learner: PolicyLearner, items: Sequence[Experience], temperature: float) -> bool:
    if learner.teacher:
        theirs = learner.teacher.host_logprobs([one.group for one in items], temperature)
        return _agrees(learner.policy, items, theirs, temperature, learner.hardware.dtype)
    # A server does not tell its precision, so the coarsest is assumed.
    served = [one.teacher_logprobs for one in items]
    return _agrees(learner.policy, items, served, temperature, torch.bfloat16)


def _agrees(
    policy: Policy,
    items: Sequence[Experience],
    theirs: Sequence[Tensor],
    temperature: float,
    dtype: torch.dtype,
) -> bool:
    """Compares by root mean square, so that a few tokens that really differ stand out."""
    own = policy.host_logprobs([one.group for one in items], temperature)
    gaps = (torch.cat(own) - torch.cat([*theirs]))[torch.cat([one.mask for one in items])]
    return bool(gaps.square().mean().sqrt() <= _OTHER_KERNELS * token_error(dtype))
