"""Sample, score, then make several updates on the result."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, groupby
from operator import not_
from statistics import fmean
from typing import Any

import numpy as np
import torch

from upweight.data.splits import HeldOut
from upweight.errors import UserError
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.losses.batch import Term
from upweight.losses.records import LossFunction
from upweight.rewards.base import Score
from upweight.rewards.failures import RewardFailure
from upweight.settings.train import TrainSettings
from upweight.sources.online.advantages import Estimator, Groups, NoAdvantage, varies
from upweight.sources.online.credit import experience_of, truncation_penalty
from upweight.sources.online.distillation import Distillation
from upweight.sources.online.pipeline import OverlappedPipeline, RolloutPipeline
from upweight.training.collector import Collector, Metrics, ScoredRollout, rollout_metrics
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Loader, Update
from upweight.training.order import shuffled_batch
from upweight.training.rounding import equals_reference, equals_teacher
from upweight.training.schedule import Schedule

_UNUSABLE_ROLLOUTS = 20

log = logging.getLogger(__name__)


class RolloutLoader(Loader):
    """Rolls out whenever the updates on the last rollout have all been made."""

    learner: PolicyLearner

    def __init__(
        self,
        learner: PolicyLearner,
        schedule: Schedule,
        collector: Collector,
        estimator: Estimator,
        settings: TrainSettings,
        with_reference: bool,
        may_skip: bool,
        distillation: Distillation | None,
    ) -> None:
        """With `may_skip`, a completion without an advantage is known to have no gradient."""
        self._may_skip, self._distillation = may_skip, distillation
        self._has_reward = not isinstance(estimator, NoAdvantage)
        self.learner, self.schedule, self._collector = learner, schedule, collector
        self._estimator, self._settings, self._with_reference = estimator, settings, with_reference
        self._rollouts = 0
        self._groups: Groups = []
        self._queue: list[list[int]] = []
        """The updates still to make on this rollout, each as indices into `_groups`."""
        pipeline = OverlappedPipeline if settings.max_staleness else RolloutPipeline
        self._pipeline = pipeline(collector, self._rows)
        if settings.truncation_buffer > collector.max_tokens:
            raise UserError("--truncation-buffer cannot be above --max-completion-tokens.")
        schedule.plan(len(collector.examples), passes_each=settings.rollout_epochs or 1)

    def prepare(self, step: int) -> None:
        self._collector.continue_after(self._rollouts)

    def update(self, step: int) -> Update:
        is_new = not self._queue
        metrics, samples = self._roll_out(step) if is_new else ({}, [])
        drawn = [one for index in self._queue.pop(0) for one in self._groups[index]]
        items = [one for one in drawn if one.stopped or not self._settings.mask_truncated]
        metrics["rollout"] = self._rollouts
        items, skipped = self._estimator.for_update(items), list[Experience]()
        idle = self._idle_terms(items)
        # Once the weights have moved, skipped items need forward passes for their ratios, and
        # sharded processes could not make those apart.
        if self._may_skip and items and (is_new or not self.learner.hardware.sharded):
            items, skipped = _by_advantage(items)
        return Update(
            items,
            len(drawn),
            metrics,
            on_policy=is_new,
            skipped=skipped,
            samples=samples,
            idle=idle,
        )

    def after_update(self, metrics: Mapping[str, float]) -> None:
        if metrics.get("approx_kl", 0.0) > (self._settings.target_kl or math.inf):
            self._queue.clear()

    def measure(self, split: HeldOut, loss: LossFunction) -> Measured:
        self._pipeline.wait()  # Held-out prompts need the same generator and rewards.
        return self._distillation.measure(split) if self._distillation else Measured()

    def state(self) -> dict[str, Any]:
        pending = self._groups if self._queue else []
        # Episodes are run again, since rewards may read environments that no file can hold.
        unscored = [] if self._collector.episodes else self._pipeline.stored(self._rollouts)
        return self._estimator.state() | {
            "rollouts": self._rollouts,
            "queue": self._queue,
            "unscored": unscored,
            "groups": [[one.stored() for one in group] for group in pending],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._estimator.load_state(state)
        self._rollouts, self._queue = state["rollouts"], state["queue"]
        self._groups = [list(map(Experience.from_stored, group)) for group in state["groups"]]
        self._pipeline.restore(self._rollouts, state["unscored"])

    def close(self) -> None:
        self._pipeline.wait()

    def _roll_out(self, step: int) -> tuple[Metrics, list[Output]]:
        updates = self._updates_on(len(self._rows(self._rollouts)))
        is_last = step + updates >= self.schedule.total_steps
        for number in range(self._rollouts, self._rollouts + _UNUSABLE_ROLLOUTS):
            scored = self._pipeline.scored(number, is_last)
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
            scored += (more := self._pipeline.scored(number + resamples, is_last))
            groups += self._usable(more)
        metrics = rollout_metrics(scored) | (
            {"resamples": resamples} if self._settings.max_resamples else {}
        )
        if not self._has_reward:
            del metrics["reward_failures"]
        elif compared := [group for group in groups if len(group) > 1]:
            metrics["constant_groups"] = fmean(not varies(group) for group in compared)
        if resamples:  # Prompts without signal only fill the places that are left.
            groups = sorted(groups, key=self._teaches, reverse=True)[:wanted]
        if self._settings.mask_truncated and not any(one.stopped for g in groups for one in g):
            log.warning(
                "Every answer of this rollout was cut off, so nothing is trained. Raise "
                "--max-completion-tokens, or use --no-mask-truncated."
            )
        if self._distillation:
            groups = self._distillation.scored(groups)
        groups, metrics["kl"] = self._compared_with_reference(self._with_old_logprobs(groups))
        has_kl = not self._is_reference([one for group in groups for one in group])
        self._groups, own_metrics = self._estimator.estimate(groups, has_kl)
        self._queue = self._minibatches()
        self._rollouts = number + resamples + 1
        self._pipeline.drop_before(self._rollouts)
        return metrics | own_metrics, self._collector.outputs(scored)

    def _idle_terms(self, items: list[Experience]) -> list[Term]:
        idle: list[Term] = ["critic"] if self._estimator.is_critic_idle else []
        # Rounding errors matter only where no advantage outweighs them.
        if self.is_unmoved and items and not any(one.advantages.any() for one in items):
            if self._is_reference(items):
                idle.append("reference")
            temperature = self._settings.temperature
            if self._distillation and equals_teacher(self.learner, items, temperature):
                idle.append("teacher")
        return idle

    def _is_reference(self, items: list[Experience]) -> bool:
        could_be = self._with_reference and self.is_unmoved
        return could_be and equals_reference(self.learner, items, self._settings.temperature)

    def _rows(self, number: int) -> list[int]:
        size = self._settings.rollout_size or self.schedule.budget.batch_size
        return shuffled_batch(len(self._collector.examples), size, self.schedule.seed, number)

    def _updates_on(self, prompts: int) -> int:
        batches = math.ceil(prompts / self.schedule.budget.batch_size)
        return batches * (self._settings.rollout_epochs or 1)

    def _usable(self, scored: list[ScoredRollout]) -> Groups:
        """Groups by prompt, without the completions that have no reward or no token to train."""
        decode, limit = self.learner.policy.codec.decode, self._collector.max_tokens
        trained = self._collector.rewards.trained
        if not self._has_reward:
            scored = [replace(one, score=Score(0.0, {})) for one in scored]
        groups = (
            [
                experience_of(
                    one, decode, truncation_penalty(one.rollout, limit, self._settings), trained
                )
                for one in group
                if one.score.total is not None and any(one.generated.group.loss_mask)
            ]
            for _, group in groupby(scored, lambda one: one.row)
        )
        return [group for group in groups if len(group) >= self._estimator.fewest_samples]

    def _teaches(self, group: list[Experience]) -> bool:
        return varies(group) and (
            any(one.stopped for one in group) or not self._settings.mask_truncated
        )

    def _with_old_logprobs(self, groups: Groups) -> Groups:
        """Recomputes the old log-probs when the sampler is remote or stale.

        A rollout with a single update needs no extra pass: that update's own gives them.
        """
        params, is_apart = self._collector.params, self._collector.generator.has_own_weights
        is_reused = self._updates_on(len(groups)) > 1
        # A server's log-probs are taken after top-k and top-p, which would skew the KL.
        is_cut = is_apart and (params.top_k or params.top_p)
        if not (is_cut or (is_reused and (is_apart or self._settings.max_staleness))):
            return groups
        wanted = [one.group for group in groups for one in group]
        with torch.no_grad():
            rows = iter(self.learner.policy.host_logprobs(wanted, self._settings.temperature))
        return [[replace(one, old_logprobs=next(rows)) for one in group] for group in groups]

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
    """Items with an advantage, and without. The first is never empty, for `sampling_gap`."""
    trained = torch.stack([one.advantages.any() for one in items]).tolist()
    trained[0] |= not any(trained)
    return [*compress(items, trained)], [*compress(items, map(not_, trained))]
