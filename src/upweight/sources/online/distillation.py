"""Rollouts that a teacher scores, token by token."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from upweight.data.records import Group
from upweight.data.splits import HeldOut, Splits
from upweight.evaluation.measures import Measured
from upweight.models.policy import Policy
from upweight.rewards.total import Rewards
from upweight.sampling.vllm.teacher import VLLMTeacher
from upweight.settings.train import TrainSettings
from upweight.sources.online.advantages import Groups
from upweight.training.collector import Collector
from upweight.training.learner import PolicyLearner

METRIC = "teacher_kl"


class Distillation:
    """Has a teacher score the student's completions, in training and on held-out prompts."""

    def __init__(
        self, learner: PolicyLearner, settings: TrainSettings, splits: Splits, rewards: Rewards
    ) -> None:
        assert settings.teacher
        self.student, self.temperature = learner.policy, settings.temperature
        self.teacher = learner.teacher or VLLMTeacher(settings.teacher, self.student, settings)
        held_out = settings.model_copy(update={"samples": settings.eval_samples})
        self.collectors = {
            split: Collector(learner.generator, held_out, examples, rewards)
            for split, examples in splits.held_out.items()
        }

    def scored(self, groups: Groups) -> Groups:
        """Adds a served teacher's log-probs. A local one runs in each forward pass instead."""
        if isinstance(self.teacher, Policy):
            return groups
        rows = iter(self.teacher.logprobs([one.group for group in groups for one in group]))
        return [[replace(one, teacher_logprobs=next(rows)) for one in group] for group in groups]

    def measure(self, split: HeldOut) -> Measured:
        """KL(student ‖ teacher) on the student's samples, in nats a token, by prompt."""
        collector = self.collectors[split]
        if not (rows := range(len(collector.examples))):
            return Measured()
        collector.generator.sync_weights()
        sampled = collector.sample(rows, 0)
        by_prompt = {
            str(row): groups
            for row, answers in enumerate(map(collector.decoded, rows, sampled))
            if (groups := [one.group for one in answers if any(one.group.loss_mask)])
        }
        if collector.episodes:
            collector.episodes.release(sampled)
        totals = iter(self._totals([one for groups in by_prompt.values() for one in groups]))
        kls = {
            row: sum(next(totals) for _ in groups) / sum(sum(one.loss_mask) for one in groups)
            for row, groups in by_prompt.items()
        }
        return Measured({METRIC: fmean(kls.values())}, by_prompt={METRIC: kls})

    @torch.no_grad()
    def _totals(self, groups: Sequence[Group]) -> list[float]:
        student, teacher = self.student, self.teacher
        if isinstance(teacher, VLLMTeacher):
            pairs = zip(student.logprobs(groups), teacher.logprobs(groups), strict=True)
            return [(own.cpu() - taught).sum().item() for own, taught in pairs]

        def exact(batch: list[Group]) -> list[float]:
            kl = student.score(batch, self.temperature, teacher.states(batch)).kl
            assert kl is not None
            return kl.sum(-1).tolist()

        return student.map(groups, exact, in_step=True)
