"""Sample, score, then make several updates on the result."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import compress, groupby
from operator import not_
from statistics import fmean
from typing import Any

import numpy as np
import torch

from upweight.engine.decode.sampler import Rollout
from upweight.errors import UserError
from upweight.rewards.total import RewardFailure
from upweight.rollout.collector import Collector, Metrics, ScoredRollout, rollout_metrics
from upweight.settings.sources import GroupSettings, OnlineSettings, RolloutSettings
from upweight.sources.rollouts.advantages import Estimator, Groups
from upweight.sources.rollouts.credit import experience_of, truncation_penalty
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Loader, Update
from upweight.training.order import shuffled_batch
from upweight.training.schedule import Schedule

_UNUSABLE_ROLLOUTS = 20

log = logging.getLogger(__name__)


class RolloutLoaderSettings(GroupSettings, OnlineSettings, RolloutSettings):
    """What `RolloutLoader` reads."""


class RolloutLoader(Loader):
    """Rolls out whenever the updates on the last rollout have all been made."""

    learner: PolicyLearner

    def __init__(
        self,
        learner: PolicyLearner,
        schedule: Schedule,
        collector: Collector,
        estimator: Estimator,
        settings: RolloutLoaderSettings,
        with_reference: bool,
        may_skip: bool = False,
    ) -> None:
        """With `may_skip`, a completion without an advantage is known to have no gradient."""
        self._may_skip = may_skip
        self.learner, self.schedule, self._collector = learner, schedule, collector
        self._estimator, self._settings, self._with_reference = estimator, settings, with_reference
        self._rollouts = 0
        self._groups: Groups = []
        self._queue: list[list[int]] = []
        """The updates still to make on this rollout, each as indices into `_groups`."""
        self._unscored: list[list[Rollout]] = []
        """The next rollout's completions, kept while a reward that is down holds the run up."""
        if settings.truncation_buffer > collector.max_tokens:
            raise UserError("--truncation-buffer cannot be above --max-completion-tokens.")
        schedule.plan(len(collector.examples), passes_each=settings.rollout_epochs or 1)

    def update(self, step: int) -> Update:
        is_new = not self._queue
        metrics = self._roll_out() if is_new else {}
        drawn = [one for index in self._queue.pop(0) for one in self._groups[index]]
        items = [one for one in drawn if one.stopped or not self._settings.mask_truncated]
        metrics["rollout"] = self._rollouts
        items, skipped = self._estimator.for_update(items), list[Experience]()
        # Once the weights have moved, skipped items need forward passes for their ratios, and
        # sharded processes could not make those apart.
        if self._may_skip and items and (is_new or not self.learner.hardware.sharded):
            items, skipped = _by_advantage(items)
        return Update(items, len(drawn), metrics, on_policy=is_new, skipped=skipped)

    def after_update(self, metrics: Mapping[str, float]) -> None:
        if metrics.get("approx_kl", 0.0) > (self._settings.target_kl or math.inf):
            self._queue.clear()

    def state(self) -> dict[str, Any]:
        pending = self._groups if self._queue else []
        # Episodes are run again, since rewards may read environments that no file can hold.
        unscored = [] if self._collector.episodes else self._unscored
        return self._estimator.state() | {
            "rollouts": self._rollouts,
            "queue": self._queue,
            "unscored": [[asdict(one) for one in group] for group in unscored],
            "groups": [[one.stored() for one in group] for group in pending],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._estimator.load_state(state)
        self._rollouts, self._queue = state["rollouts"], state["queue"]
        self._groups = [list(map(Experience.from_stored, group)) for group in state["groups"]]
        self._unscored = [[Rollout(**one) for one in group] for group in state["unscored"]]

    def _roll_out(self) -> Metrics:
        for number in range(self._rollouts, self._rollouts + _UNUSABLE_ROLLOUTS):
            scored = self._collect(number)
            if groups := self._usable(scored):
                break
        else:
            raise RewardFailure(
                f"The reward failed so often that {_UNUSABLE_ROLLOUTS} rollouts in a row had "
                "nothing to learn from. Mend the reward, then continue with --resume."
            )
        wanted, resamples = len(groups), 0
        while resamples < self._settings.max_resamples and sum(map(self._teaches, groups)) < wanted:
            resamples += 1
            scored += (more := self._collect(number + resamples))
            groups += self._usable(more)
        metrics = rollout_metrics(scored) | (
            {"resamples": resamples} if self._settings.max_resamples else {}
        )
        if compared := [group for group in groups if len(group) > 1]:
            metrics["constant_groups"] = fmean(not _varies(group) for group in compared)
        if resamples:  # The others only fill what places are left.
            groups = sorted(groups, key=self._teaches, reverse=True)[:wanted]
        if self._settings.mask_truncated and not any(one.stopped for g in groups for one in g):
            log.warning(
                "Every answer of this rollout was cut off, so nothing is trained. Raise "
                "--max-completion-tokens, or use --no-mask-truncated."
            )
        groups, metrics["kl"] = self._compared_with_reference(groups)
        self._groups, own_metrics = self._estimator.estimate(groups)
        self._queue = self._minibatches()
        self._rollouts, self._unscored = number + resamples + 1, []
        return metrics | own_metrics

    def _collect(self, number: int) -> list[ScoredRollout]:
        size = self._settings.rollout_size or self.schedule.budget.batch_size
        rows = shuffled_batch(len(self._collector.examples), size, self.schedule.seed, number)
        self._collector.generator.sync_weights()
        if number != self._rollouts:
            return self._collector.score(rows, self._collector.sample(rows, number + 1))
        self._unscored = self._unscored or self._collector.sample(rows, number + 1)
        return self._collector.score(rows, self._unscored)

    def _usable(self, scored: list[ScoredRollout]) -> Groups:
        """By prompt, without the completions whose reward failed or that have no token to train."""
        decode, limit = self.learner.policy.codec.decode, self._collector.max_tokens
        groups = (
            [
                experience_of(one, decode, truncation_penalty(one.rollout, limit, self._settings))
                for one in group
                if one.score.total is not None and any(one.generated.group.loss_mask)
            ]
            for _, group in groupby(scored, lambda one: one.row)
        )
        return [group for group in groups if len(group) >= self._estimator.fewest_samples]

    def _teaches(self, group: list[Experience]) -> bool:
        return _varies(group) and (
            any(one.stopped for one in group) or not self._settings.mask_truncated
        )

    def _compared_with_reference(self, groups: Groups) -> tuple[Groups, float]:
        """Also returns the mean KL. Where no loss needs it, one prompt gives the estimate."""
        measured = groups if self._with_reference else groups[:1]
        with self.learner.reference.active() as reference:
            wanted = [one.group for group in measured for one in group]
            rows = iter(reference.host_logprobs(wanted, self._settings.temperature))
        measured = [[replace(one, reference_logprobs=next(rows)) for one in g] for g in measured]
        kl = fmean(one.kl.sum().item() for group in measured for one in group)
        return measured if self._with_reference else groups, kl

    def _minibatches(self) -> list[list[int]]:
        size, epochs = self.schedule.budget.batch_size, self._settings.rollout_epochs or 1
        random = np.random.default_rng([self.schedule.seed, self._rollouts, 2])
        orders = [random.permutation(len(self._groups)) for _ in range(epochs)]
        return [
            o[start : start + size].tolist() for o in orders for start in range(0, len(o), size)
        ]


def _by_advantage(items: list[Experience]) -> tuple[list[Experience], list[Experience]]:
    """Those with an advantage, and those without. One always stays, to measure `sampling_gap`."""
    trained = torch.stack([one.advantages.any() for one in items]).tolist()
    trained[0] |= not any(trained)
    return [*compress(items, trained)], [*compress(items, map(not_, trained))]


def _varies(group: list[Experience]) -> bool:
    return len({one.rewards.item() for one in group}) > 1
