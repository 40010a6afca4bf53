"""From a rollout's rewards to its advantages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from upweight.losses.advantages import decoupled_advantages, gae, group_advantages, whiten
from upweight.losses.numerics import differ
from upweight.losses.running import KLController, RunningMoments
from upweight.models.critic import Critic
from upweight.models.policy import padded
from upweight.settings.sources import CriticSettings
from upweight.training.collector import Metrics
from upweight.training.experience import Experience

Groups = list[list[Experience]]
"""A rollout's completions, by prompt."""


def varies(group: Sequence[Experience]) -> bool:
    """Whether the rewards differ, and the answers are not all the same one."""
    is_one_answer = all(one.group == group[0].group for one in group)
    return not is_one_answer and differ([one.rewards.item() for one in group])


class Estimator(Protocol):
    """A way to estimate advantages."""

    fewest_samples: int
    """A prompt left with fewer scored completions is skipped."""
    is_critic_idle: bool = False
    """Whether the last rollout has nothing to teach a critic."""

    def estimate(self, groups: Groups, has_kl: bool) -> tuple[Groups, Metrics]:
        """Fill in a new rollout's advantages. Without `has_kl`, its KL is rounding and ignored."""

    def for_update(self, items: list[Experience]) -> list[Experience]:
        """Normalise the advantages of one update's items, if this estimator does."""
        return items

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        return


@dataclass
class GroupRelative(Estimator):
    """A completion's baseline is the completions of its prompt."""

    scale: Literal["group", "batch", "none", "each"]
    leave_one_out: bool
    kl_weight: float
    weights: Sequence[float] = ()
    """Of the trained rewards."""
    fewest_samples = 2

    def estimate(self, groups: Groups, has_kl: bool) -> tuple[Groups, Metrics]:
        if self.scale == "each":
            parts = [self._parts(group, self.kl_weight * has_kl) for group in groups]
            found = iter(torch.cat(decoupled_advantages(parts, torch.tensor([*self.weights, 1.0]))))
        else:
            rewards = [self._penalized(group, self.kl_weight * has_kl) for group in groups]
            found = iter(torch.cat(group_advantages(rewards, self.scale, self.leave_one_out)))
        return [[replace(one, advantages=next(found) * one.mask) for one in g] for g in groups], {}

    def _parts(self, group: Sequence[Experience], kl_weight: float) -> Tensor:
        """The penalties count as one more reward. Scores that differ by rounding are equal."""
        parts = torch.stack([one.reward_parts for one in group])
        if kl_weight:
            parts[:, -1] -= kl_weight * torch.stack([one.kl.sum() for one in group])
        is_one_answer = all(one.group == group[0].group for one in group)
        for column in parts.T:
            if is_one_answer or not differ(column[column.isfinite()].tolist() or [0.0]):
                column.zero_()
        return parts

    def _penalized(self, group: Sequence[Experience], kl_weight: float) -> Tensor:
        rewards = torch.cat([one.rewards for one in group])
        if not varies(group):
            rewards = rewards[:1].expand_as(rewards)
        if not kl_weight:
            return rewards
        return rewards - kl_weight * torch.stack([one.kl.sum() for one in group])


class NoAdvantage(Estimator):
    """For a run without a reward, which learns from its teacher alone."""

    fewest_samples = 1

    def estimate(self, groups: Groups, has_kl: bool) -> tuple[Groups, Metrics]:
        return [[replace(one, advantages=0 * one.token_rewards) for one in g] for g in groups], {}


def _whole_reward(one: Experience) -> float:
    return (one.token_rewards - one.sentence_rewards).sum().item()


def _centred(items: Sequence[Experience], sizes: Sequence[int]) -> Sequence[Experience]:
    """Takes the mean reward of a prompt's other answers off each answer's last token.

    A reward model that learnt from rankings adds an arbitrary amount for each prompt. A new critic
    cannot predict it, so it would drown the differences between answers. An answer that has lost
    its siblings is compared with the rest of the rollout.
    """
    if len(items) == len(sizes):
        return items
    wholes, baselines = torch.tensor([*map(_whole_reward, items)], dtype=torch.float64), []
    for own in wholes.split([*sizes]):
        pool = own if len(own) > 1 else wholes
        baselines += ((pool.sum() - own) / (len(pool) - 1)).tolist()
    centred = [replace(one, token_rewards=one.token_rewards.clone()) for one in items]
    for one, baseline in zip(centred, baselines, strict=True):
        one.token_rewards[one.mask.nonzero()[-1]] -= baseline
    return centred


class GAE(Estimator):
    """A critic's values spread each reward, and a KL penalty, over the tokens.

    Where the rewards tell no answers apart, only the penalty is left, and it is not whitened:
    that would raise the critic's errors, or a slight KL, to the size of a real advantage.
    """

    fewest_samples = 1

    def __init__(self, critic: Critic, settings: CriticSettings, kl_weight: float) -> None:
        self._critic, self._settings = critic, settings
        self._moments, self._sentence_squares = RunningMoments(), RunningMoments()
        self._kl = KLController(kl_weight, settings.adaptive_kl, settings.adaptive_kl_horizon)
        self._rollout_kl_weight = 0.0

    def estimate(self, groups: Groups, has_kl: bool) -> tuple[Groups, Metrics]:
        items = self._with_values([one for group in groups for one in group])
        paid = items
        if self._settings.normalize_rewards and self._settings.group_baseline:
            paid = _centred(items, [*map(len, groups)])
        self._moments.update([*map(_whole_reward, paid)])
        self._sentence_squares.update([i.sentence_rewards.square().sum().item() for i in items])
        self.is_critic_idle = not self._has_signal(groups)
        self._rollout_kl_weight = self._kl.weight * has_kl
        advantages, returns = self._gae(items, [(self._rewards(i), i.values) for i in paid])
        estimated = (
            replace(one, advantages=advantage, returns=total)
            for one, advantage, total in zip(items, advantages, returns, strict=True)
        )
        metrics: Metrics = {"kl_weight": self._kl.weight}
        if self._kl.weight:
            self._kl.update(fmean(one.kl.sum().item() for one in items), len(items))
        return [[next(estimated) for _ in group] for group in groups], metrics

    def for_update(self, items: list[Experience]) -> list[Experience]:
        if not items or not (self.is_critic_idle or self._settings.whiten_advantages):
            return items
        # Whitening takes off the update's mean, so equal rewards leave nothing real.
        if self.is_critic_idle or (len(items) > 1 and not self._any_varies([items])):
            rows, _ = self._gae(items, [(0 * one.values, 0 * one.values) for one in items])
        else:
            advantages, masks = [one.advantages for one in items], [one.mask for one in items]
            rows = [*whiten(torch.cat(advantages), torch.cat(masks)).split([*map(len, masks)])]
        return [replace(item, advantages=row) for item, row in zip(items, rows, strict=True)]

    def state(self) -> dict[str, Any]:
        parts = {"moments": self._moments, "sentence_squares": self._sentence_squares}
        own = {"kl": asdict(self._kl), "rollout": [self.is_critic_idle, self._rollout_kl_weight]}
        return {name: asdict(part) for name, part in parts.items()} | own

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._moments, self._kl = RunningMoments(**state["moments"]), KLController(**state["kl"])
        self._sentence_squares = RunningMoments(**state["sentence_squares"])
        self.is_critic_idle, self._rollout_kl_weight = state["rollout"]

    def _gae(
        self, items: Sequence[Experience], rewards_and_values: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each item's advantages and returns, with the KL penalty taken off its rewards."""
        weight, groups = self._rollout_kl_weight, [one.group for one in items]
        rows = (
            (earned - weight * one.kl if weight else earned, expected, one.mask)
            for one, (earned, expected) in zip(items, rewards_and_values, strict=True)
        )
        rewards, values, mask = (padded(torch.cat(c), groups) for c in zip(*rows, strict=True))
        found = gae(rewards, values, mask, self._settings.gamma, self._settings.gae_lambda)
        advantages, returns = (
            [row[: len(one.values)] for one, row in zip(items, each, strict=True)] for each in found
        )
        return advantages, returns

    def _has_signal(self, groups: Groups) -> bool:
        """Whether rewards vary within a prompt, or else in the rollout, or else over rollouts."""
        items = [one for group in groups for one in group]
        if len(items) == 1:
            is_unusual = differ([_whole_reward(items[0]), self._moments.mean])
            return is_unusual or bool(items[0].sentence_rewards.any())
        return self._any_varies([group for group in groups if len(group) > 1] or [items])

    def _any_varies(self, compared: Groups) -> bool:
        if self._settings.gamma < 1 and not self._settings.normalize_rewards:
            compared = [[*map(self._discounted, group)] for group in compared]
        return any(map(varies, compared))

    def _discounted(self, one: Experience) -> Experience:
        """A reward that is not centred is worth more, or less, the sooner it comes."""
        rewards = one.token_rewards[one.mask]
        return replace(one, rewards=rewards @ self._settings.gamma ** torch.arange(len(rewards)))

    def _rewards(self, one: Experience) -> Tensor:
        return self._normalized(one) if self._settings.normalize_rewards else one.token_rewards

    def _normalized(self, one: Experience) -> Tensor:
        """Scales every token's reward alike, and takes the running mean off the last token.

        Sentence rewards are not centred: their zero is already neutral, and their whole mean
        would be charged to the last sentence.
        """
        rewards, last = one.token_rewards.clone(), one.mask.nonzero()[-1]
        if squares := self._sentence_squares.mean:
            rewards[last] -= self._moments.mean
            return rewards / math.sqrt(self._moments.deviation**2 + squares)
        zero, unit, total = self._moments.standardize([0.0, 1.0, rewards.sum().item()])
        rewards *= unit - zero
        rewards[last] += total - rewards.sum()
        return rewards

    @torch.no_grad()
    def _with_values(self, items: Sequence[Experience]) -> Sequence[Experience]:
        """A forward pass of the critic, unless the generator already gave the values."""
        if all(len(one.values) for one in items):
            return items
        critic, groups = self._critic, [one.group for one in items]
        rows = critic.backbone.map(groups, lambda batch: list(critic.values(batch).cpu()))
        return [replace(i, values=row[: len(i.mask)]) for i, row in zip(items, rows, strict=True)]
