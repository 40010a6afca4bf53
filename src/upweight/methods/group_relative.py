"""GRPO and RLOO: an answer's baseline is the other answers to its prompt."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from upweight.losses.advantages import grpo_advantages, rloo_advantages
from upweight.losses.policy_gradient import grpo_loss, rloo_loss
from upweight.losses.records import Loss
from upweight.methods.experience import Experience, Figures, token_count
from upweight.methods.online import Online
from upweight.models.policy import Scores
from upweight.training.method import Update


class GroupRelative(Online):
    fewest_samples = 2

    @abstractmethod
    def advantages(self, group: Sequence[Experience]) -> Tensor: ...

    def credit(self, groups: list[list[Experience]]) -> tuple[list[list[Experience]], Figures]:
        credited = [
            [
                replace(answer, advantages=advantage.repeat(len(answer.ids)))
                for answer, advantage in zip(group, self.advantages(group), strict=True)
            ]
            for group in groups
        ]
        return credited, {}

    def answer_advantages(self, items: Sequence[Experience]) -> Tensor:
        return self.padded([item.advantages for item in items])[:, 0]


class GRPO(GroupRelative):
    def advantages(self, group: Sequence[Experience]) -> Tensor:
        return grpo_advantages(torch.stack([answer.rewards.sum() for answer in group]))

    def minibatch(self, items: list[Experience]) -> Update[Experience]:
        return Update(items, token_count(items))

    def surrogate(self, items: Sequence[Experience], scores: Scores, old: Tensor) -> Loss:
        settings, kl_weight = self.settings, self.settings.kl_weight or 0.0
        reference = self.padded([item.reference_logprobs for item in items]) if kl_weight else None
        advantages = self.answer_advantages(items)
        return grpo_loss(
            scores.logprobs, old, advantages, scores.mask, settings.clip_range, reference, kl_weight
        )


class RLOO(GroupRelative):
    def advantages(self, group: Sequence[Experience]) -> Tensor:
        kl_weight = self.settings.kl_weight or 0.0
        return rloo_advantages(
            torch.stack([answer.rewards.sum() - kl_weight * answer.kl.sum() for answer in group])
        )

    def minibatch(self, items: list[Experience]) -> Update[Experience]:
        return Update(items, len(items))

    def surrogate(self, items: Sequence[Experience], scores: Scores, old: Tensor) -> Loss:
        advantages = self.answer_advantages(items)
        return rloo_loss(scores.logprobs, old, advantages, scores.mask, self.settings.clip_range)
