"""PPO: a critic spreads each reward over the tokens that led to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from upweight.losses.advantages import gae, whiten
from upweight.losses.policy_gradient import clipped_policy_loss, clipped_value_loss
from upweight.losses.records import Loss
from upweight.losses.running import KLController, RunningMoments
from upweight.methods.base import Job
from upweight.methods.experience import Experience, Figures, token_count
from upweight.methods.online import Online
from upweight.models.critic import Critic
from upweight.models.policy import Scores
from upweight.training.method import Update


class PPO(Online):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        self.critic = Critic.starting_from(self.policy, settings)
        self.value_head = self.critic.head if self.critic.shared else None
        self._moments = RunningMoments()
        self._sentence_squares = RunningMoments()
        self._kl = KLController(
            settings.kl_weight or 0.0, settings.adaptive_kl, settings.adaptive_kl_horizon
        )

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | self.critic.parameters()

    def credit(self, groups: list[list[Experience]]) -> tuple[list[list[Experience]], Figures]:
        answers = self._with_values([answer for group in groups for answer in group])
        self._moments.update([(a.rewards - a.sentence_rewards).sum().item() for a in answers])
        self._sentence_squares.update([a.sentence_rewards.square().sum().item() for a in answers])
        mask = self.padded([torch.ones(len(answer.ids), dtype=torch.bool) for answer in answers])
        rewards = self.padded([self._shaped_rewards(answer) for answer in answers])
        values = self.padded([answer.values for answer in answers])
        advantages, returns = gae(
            rewards, values, mask, self.settings.gamma, self.settings.gae_lambda
        )
        credited = (
            replace(answer, advantages=advantage[real].cpu(), returns=total[real].cpu())
            for answer, advantage, total, real in zip(
                answers, advantages, returns, mask, strict=True
            )
        )
        figures: Figures = {"kl_weight": self._kl.weight}
        self._kl.update(fmean(answer.kl.sum().item() for answer in answers), len(answers))
        return [[next(credited) for _ in group] for group in groups], figures

    def minibatch(self, items: list[Experience]) -> Update[Experience]:
        if self.settings.whiten_advantages:
            flat = torch.cat([item.advantages for item in items])
            rows = whiten(flat, torch.ones_like(flat, dtype=torch.bool))
            whitened = zip(items, rows.split([len(item.ids) for item in items]), strict=True)
            items = [replace(item, advantages=row) for item, row in whitened]
        return Update(items, token_count(items))

    def surrogate(self, items: Sequence[Experience], scores: Scores, old: Tensor) -> Loss:
        settings, mask = self.settings, scores.mask
        advantages = self.padded([item.advantages for item in items])
        policy = clipped_policy_loss(scores.logprobs, old, advantages, mask, settings.clip_range)
        value = clipped_value_loss(
            self.critic.values([i.group for i in items])
            if scores.values is None
            else scores.values,
            self.padded([item.values for item in items]),
            self.padded([item.returns for item in items]),
            mask,
            None if settings.value_clip == "off" else settings.value_clip,
        )
        total = policy.total + settings.value_weight * value.total
        return Loss(total, policy.figures | value.figures)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.critic.save(folder)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "moments": asdict(self._moments),
            "sentence_squares": asdict(self._sentence_squares),
            "kl": asdict(self._kl),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._moments, self._kl = RunningMoments(**state["moments"]), KLController(**state["kl"])
        self._sentence_squares = RunningMoments(**state["sentence_squares"])

    def _shaped_rewards(self, answer: Experience) -> Tensor:
        rewards = answer.rewards
        if self.settings.normalize_rewards:
            rewards = self._normalized(rewards)
        return rewards - self._kl.weight * answer.kl

    def _normalized(self, rewards: Tensor) -> Tensor:
        """One factor for every token, and the mean of whole answers' rewards off the last.

        Sentences are not centred. Neutral is their zero, and their mean would all be charged to
        the last of them.
        """
        if squares := self._sentence_squares.mean:
            centred = torch.cat([rewards[:-1], rewards[-1:] - self._moments.mean])
            return centred / math.sqrt(self._moments.deviation**2 + squares)
        zero, one, total = self._moments.standardize([0.0, 1.0, rewards.sum().item()])
        rewards = rewards * (one - zero)
        rewards[-1] += total - rewards.sum()
        return rewards

    @torch.no_grad()
    def _with_values(self, answers: list[Experience]) -> list[Experience]:
        """A forward pass of the critic, unless sampling already gave the values."""
        if all(len(answer.values) for answer in answers):
            return answers
        groups = [answer.group for answer in answers]
        rows = self.critic.trunk.map(groups, lambda batch: list(self.critic.values(batch).cpu()))
        return [replace(a, values=row[: len(a.ids)]) for a, row in zip(answers, rows, strict=True)]
