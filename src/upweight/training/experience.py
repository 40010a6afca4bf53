"""What every source hands to a policy's forward pass, and how that becomes a `Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.kernels.transfer import upload
from upweight.losses.batch import Batch, Values
from upweight.models.policy import Scores, padded
from upweight.training.loader import Update

UNKNOWN = torch.zeros(0)
_BY_TOKEN = (
    *("advantages", "sampled_logprobs", "old_logprobs", "reference_logprobs", "teacher_logprobs"),
    *("values", "returns", "sentences"),
)


@dataclass(frozen=True)
class Experience:
    """A group with what its source knows about it. What it does not know stays empty.

    Tensors hold a value for each completion token, end to end, unless marked.
    """

    group: Group
    advantages: Tensor = UNKNOWN
    reference_logprobs: Tensor = UNKNOWN
    sampled_logprobs: Tensor = UNKNOWN
    old_logprobs: Tensor = UNKNOWN
    """The policy's before it trained on the rollout, if the sampler is remote or stale."""
    teacher_logprobs: Tensor = UNKNOWN
    values: Tensor = UNKNOWN
    returns: Tensor = UNKNOWN
    sentences: Tensor = UNKNOWN
    """The number of each token's sentence."""
    token_rewards: Tensor = UNKNOWN
    """A rollout's reward, on the tokens that earned it."""
    sentence_rewards: Tensor = UNKNOWN
    """The part of `token_rewards` that sentences earned."""
    rewards: Tensor = UNKNOWN  # [completions]
    reward_parts: Tensor = UNKNOWN
    """A rollout's score from each trained reward, unweighted, and then its penalty."""
    labels: Tensor = UNKNOWN  # [completions]
    stopped: bool = True
    """False for a rollout that was cut off."""

    @property
    def mask(self) -> Tensor:
        return torch.tensor(self.group.loss_mask, dtype=torch.bool)

    @property
    def kl(self) -> Tensor:
        """An estimate, for each sampled token, of the policy's KL from the reference."""
        own = self.old_logprobs if len(self.old_logprobs) else self.sampled_logprobs
        return own - self.reference_logprobs

    def stored(self) -> dict[str, Any]:
        """For a checkpoint, whose tensors may share no memory."""
        return {key: it.clone() if isinstance(it, Tensor) else it for key, it in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(Group(*stored["group"]), **{k: v for k, v in stored.items() if k != "group"})


def collate(items: Sequence[Experience], scores: Scores, update: Update, max_tokens: int) -> Batch:
    """Some of an update's items with their forward pass."""
    mask, known = scores.mask, _columns(items, scores.mask.device)
    advantages, sampled = known.get("advantages"), known.get("sampled_logprobs")
    old_values, returns, values = known.get("values"), known.get("returns"), None
    if scores.values is not None and old_values is not None and returns is not None:
        values = Values(scores.values, old_values, returns)
    # Until the first update, any gap to the sampler's log-probs is only rounding, which in
    # bf16 would add up to a clipped ratio over a long completion.
    old = known.get("old_logprobs", sampled)
    old = scores.logprobs.detach() if update.on_policy or old is None else old
    return Batch(
        logprobs=scores.logprobs,
        mask=mask,
        advantages=mask.float() if advantages is None else advantages,
        old_logprobs=old,
        sampled_logprobs=sampled,
        reference_logprobs=known.get("reference_logprobs"),
        kl=scores.kl,
        teacher_logprobs=known.get("teacher_logprobs"),
        entropy=scores.entropy,
        values=values,
        sentences=known.get("sentences"),
        rewards=known.get("rewards"),
        labels=known.get("labels"),
        group_sizes=[len(item.group.completions) for item in items],
        mismatched_kl=update.mismatched_kl,
        max_tokens=max_tokens,
    )


def _columns(items: Sequence[Experience], device: torch.device) -> dict[str, Tensor]:
    """The fields that every item knows, in a `Batch`'s shapes and copied together."""
    groups, mask = [item.group for item in items], loss_mask(items)
    known = {}
    for name in (*_BY_TOKEN, "rewards", "labels"):
        parts = [getattr(item, name) for item in items]
        if all(map(len, parts)):
            flat = torch.cat(parts)
            known[name] = padded(flat, groups).where(mask, 0) if name in _BY_TOKEN else flat
    return dict(zip(known, upload(list(known.values()), device), strict=True))


def loss_mask(items: Sequence[Experience]) -> Tensor:
    return padded(torch.cat([item.mask for item in items]), [item.group for item in items])
