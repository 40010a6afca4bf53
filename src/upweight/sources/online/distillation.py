"""Rollouts that a teacher scores, token by token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from upweight.data.records import Group
from upweight.data.splits import HeldOut
from upweight.models.policy import Policy
from upweight.sampling.vllm.teacher import VLLMTeacher
from upweight.sources.online.advantages import Groups
from upweight.training.collector import Collector
from upweight.training.loader import HeldOutMetrics

METRIC = "teacher_kl"


@dataclass(frozen=True)
class Distillation:
    """Has a teacher score the student's completions, in training and on held-out prompts."""

    student: Policy
    teacher: Policy | VLLMTeacher
    temperature: float
    collectors: Mapping[HeldOut, Collector]

    def scored(self, groups: Groups) -> Groups:
        """A local teacher's whole distribution is too large to keep. The learner runs it."""
        if isinstance(self.teacher, Policy):
            return groups
        rows = iter(self.teacher.logprobs([one.group for group in groups for one in group]))
        return [[replace(one, teacher_logprobs=next(rows)) for one in group] for group in groups]

    def measure(self, split: HeldOut) -> HeldOutMetrics:
        """KL(student ‖ teacher) on the student's samples, in nats a token, by prompt."""
        collector = self.collectors[split]
        if not (rows := range(len(collector.examples))):
            return HeldOutMetrics()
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
        return HeldOutMetrics({METRIC: fmean(kls.values())}, by_prompt={METRIC: kls})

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
