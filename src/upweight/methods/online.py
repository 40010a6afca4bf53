"""What PPO, GRPO and RLOO share: sample, score, then make several updates on the result."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from upweight.engine.decode.sampler import Rollout
from upweight.losses.records import Loss, Mean
from upweight.methods.base import Job, PolicyMethod
from upweight.methods.experience import (
    Experience,
    Figures,
    describe,
    experience_of,
    scored_samples,
    stored,
)
from upweight.models.policy import Scores
from upweight.rewards.total import RewardFailure
from upweight.rollout.answers import rollout_decoding
from upweight.training.method import Update
from upweight.training.order import shuffled_batch

_UNUSABLE_ROLLOUTS = 20


class Online(PolicyMethod[Experience]):
    fewest_samples = 1
    """A prompt left with fewer scored answers is skipped."""
    value_head: Callable[[Tensor], Tensor] | None = None
    """Applied to the policy's states while it samples."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        self._decoding = rollout_decoding(self.policy, settings)
        self._rollouts = 0
        self._groups: list[list[Experience]] = []
        # The updates still to make on this rollout, each as indices into `_groups`.
        self._queue: list[list[int]] = []
        self._is_on_policy = False
        self._unscored: list[list[Rollout]] = []
        """The next rollout's answers, kept while a reward that is down holds the run up."""
        self.plan(len(job.splits.train), passes_each=settings.rollout_epochs or 1)

    @abstractmethod
    def credit(self, groups: list[list[Experience]]) -> tuple[list[list[Experience]], Figures]:
        """Fill in the advantages of a new rollout."""

    @abstractmethod
    def minibatch(self, items: list[Experience]) -> Update[Experience]: ...

    @abstractmethod
    def surrogate(self, items: Sequence[Experience], scores: Scores, old: Tensor) -> Loss: ...

    def update(self, step: int) -> Update[Experience]:
        self._is_on_policy = not self._queue
        figures = {} if self._queue else self._roll_out()
        items = [answer for index in self._queue.pop(0) for answer in self._groups[index]]
        return replace(self.minibatch(items), figures={"rollout": self._rollouts, **figures})

    def after_update(self, figures: Mapping[str, float]) -> None:
        if figures["approx_kl"] > (self.settings.target_kl or math.inf):
            self._queue.clear()

    def loss(self, items: Sequence[Experience]) -> Loss:
        groups = [item.group for item in items]
        scores = self.policy.score(groups, self.settings.temperature, value_head=self.value_head)
        sampled = self.padded([item.logprobs for item in items])
        # Until the first update, any gap to the sampler's log-probs is only rounding, which in
        # bf16 would add up to a clipped ratio over a long answer.
        current = scores.logprobs.detach()
        loss = self.surrogate(items, scores, current if self._is_on_policy else sampled)
        if self._is_on_policy:
            loss.figures["sampling_gap"] = Mean.of((current - sampled).abs(), scores.mask)
        return loss

    def state(self) -> dict[str, Any]:
        pending = self._groups if self._queue else []
        return super().state() | {
            "rollouts": self._rollouts,
            "queue": self._queue,
            "unscored": [[asdict(sample) for sample in samples] for samples in self._unscored],
            "groups": [[stored(answer) for answer in group] for group in pending],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._rollouts, self._queue = state["rollouts"], state["queue"]
        self._groups = [[Experience(**answer) for answer in group] for group in state["groups"]]
        self._unscored = [[Rollout(**one) for one in samples] for samples in state["unscored"]]

    def _roll_out(self) -> Figures:
        for number in range(self._rollouts, self._rollouts + _UNUSABLE_ROLLOUTS):
            groups, figures = self._collect(number)
            if groups:
                break
        else:
            raise RewardFailure(
                f"The reward failed so often that {_UNUSABLE_ROLLOUTS} rollouts in a row had "
                "nothing to learn from. Mend the reward, then continue with --resume."
            )
        groups, figures["kl"] = self._with_reference(groups)
        self._groups, own_figures = self.credit(groups)
        self._queue = self._minibatches()
        self._rollouts, self._unscored = number + 1, []
        return figures | own_figures

    def _collect(self, number: int) -> tuple[list[list[Experience]], Figures]:
        """A rollout's answers by prompt, without those whose reward failed."""
        settings, train = self.settings, self.job.splits.train
        size = settings.rollout_size or settings.batch_size
        rows = shuffled_batch(len(train), size, settings.seed, number)
        prompts = [self.policy.codec.prompt_ids(train[row]) for row in rows]
        keys = [(settings.seed, number + 1, row, 1) for row in rows]
        is_next = number == self._rollouts
        kept = self._unscored if is_next else []
        sampled = kept or self.policy.sample(prompts, keys, self._decoding, self.value_head)
        if is_next:
            self._unscored = sampled
        answers, scores = scored_samples(self.policy, self.job, rows, sampled)
        remaining = iter(scores)
        groups = [
            [
                experience_of(prompt, sample, score, self.policy.codec.decode)
                for sample, score in zip(samples, remaining, strict=False)
                if score.total is not None
            ]
            for prompt, samples in zip(prompts, sampled, strict=True)
        ]
        groups = [group for group in groups if len(group) >= self.fewest_samples]
        figures = describe([one for samples in sampled for one in samples], scores, groups)
        return groups, figures | {"sample": answers[0].text}

    def _with_reference(
        self, groups: list[list[Experience]]
    ) -> tuple[list[list[Experience]], float]:
        """Also returns the mean KL. Where no penalty needs it, one prompt gives the estimate."""
        count = len(groups) if self.settings.kl_weight else 1
        with self.reference.active() as reference:
            wanted = [answer.group for group in groups[:count] for answer in group]
            rows = iter(reference.logprobs(wanted, self.settings.temperature))
        compared = [
            [replace(answer, reference_logprobs=next(rows).cpu()) for answer in group]
            for group in groups[:count]
        ]
        kl = fmean(answer.kl.sum().item() for group in compared for answer in group)
        return compared + groups[count:], kl

    def _minibatches(self) -> list[list[int]]:
        settings, size = self.settings, self.settings.batch_size
        random = np.random.default_rng([settings.seed, self._rollouts, 2])
        orders = [
            random.permutation(len(self._groups)) for _ in range(settings.rollout_epochs or 1)
        ]
        return [
            o[start : start + size].tolist() for o in orders for start in range(0, len(o), size)
        ]
