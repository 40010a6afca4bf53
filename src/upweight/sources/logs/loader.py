"""Logged answers, batch by batch, and the rounds that add more."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from upweight.data.splits import HeldOut
from upweight.evaluation.records import Output
from upweight.losses.records import LossFunction
from upweight.runtime.cache import Cache
from upweight.sources.logs.dataset import LogDataset
from upweight.sources.logs.rounds import Rounds
from upweight.sources.logs.samplers import LogSampler
from upweight.sources.logs.source import answers_seen
from upweight.training.collector import Metrics
from upweight.training.experience import UNKNOWN, Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import HeldOutMetrics, Loader, Update
from upweight.training.rounding import equals_reference
from upweight.training.schedule import Schedule

log = logging.getLogger(__name__)


class LogLoader(Loader):
    """Weighs the logs and draws from them. With a `cache`, they have the reference's log-probs."""

    learner: PolicyLearner

    def __init__(
        self,
        learner: PolicyLearner,
        schedule: Schedule,
        logs: LogDataset,
        sampler: LogSampler,
        rounds: Rounds,
        cache: Cache | None,
        refresh_threshold: float | None,
    ) -> None:
        self.learner, self.schedule, self._logs, self._sampler = learner, schedule, logs, sampler
        self._rounds, self._cache, self._refresh_threshold = rounds, cache, refresh_threshold
        self._weights: dict[str, list[float]] = {}
        self._reference_logprobs: dict[tuple[str, int], Tensor] = {}
        self._reference_score: float | None = None
        if rounds.count:
            schedule.plan(
                answers_seen(len(logs.answers["train"]), rounds.answers_each, rounds.count)
            )

    def prepare(self, step: int) -> None:
        if self._rounds.count and not self._rounds.begun:
            return
        self._weights = self._weights or self._logs.weights(self.learner.reference_generator())
        self.advantage_stats = self._sampler.plan(
            self._logs.answers["train"], self._weights["train"]
        )
        if self._cache:
            steps = range(step, self._steps.stop)
            drawn = {row for at in steps for row in self._sampler.rows(at, self._steps.start)[0]}
            self._compute_reference("train", sorted(drawn))
        self.learner.reference.release()

    def update(self, step: int) -> Update:
        metrics, samples = self._next_round(step) if step >= self._steps.stop else ({}, [])
        rows, drawn = self._sampler.rows(step, self._steps.start)
        answers, weights = self._logs.answers["train"], self._weights["train"]
        metrics["weight"] = sum(max(answers[r].priority(weights[r]), 0) for r in rows) / drawn
        if self._rounds.count:
            metrics["round"] = self._rounds.begun
        items = [self._experience("train", row) for row in rows]
        # Beside an advantage, rounding does no harm.
        is_idle = self.is_unmoved and items and not any(one.advantages.any() for one in items)
        if is_idle and equals_reference(self.learner, items):
            return Update(items, drawn, metrics, samples=samples, idle=["reference"])
        return Update(items, drawn, metrics, samples=samples)

    def measure(self, split: HeldOut, loss: LossFunction) -> HeldOutMetrics:
        rows = [
            row for row, one in enumerate(self._logs.answers[split]) if self._sampler.counts(one)
        ]
        if self._sampler.validates_on_loss:
            self._compute_reference(split, rows)
        items = [self._experience(split, row) for row in rows]
        if not (
            items := [i for i in items if self._sampler.validates_on_loss or i.advantages.any()]
        ):
            return HeldOutMetrics()
        batch = self.learner.held_out_batch(Update(items, len(rows)))
        return HeldOutMetrics(self._sampler.held_out_metrics(batch, loss, len(rows)))

    def after_new_best(self, step: int, score: float) -> None:
        """Make the policy the reference, if it is enough better and something is left to learn."""
        if self._reference_score is None:
            self._reference_score = score
            return
        threshold = self._refresh_threshold
        if (
            threshold is None
            or score <= self._reference_score + threshold
            or step == self._steps.stop
        ):
            return
        weights = self._logs.weights(nullcontext(self.learner.generator))["train"]
        weighed = zip(self._logs.answers["train"], weights, strict=True)
        if not any(self._sampler.counts(one) and one.priority(w) > 0 for one, w in weighed):
            log.warning("No logged answer beats update %d's model, so the reference stays.", step)
            return
        log.info("The model of update %d is the new reference.", step)
        self.learner.reference.move_to(step)
        self._reference_logprobs, self._reference_score = {}, score
        self._weights["train"] = weights  # Held-out ones stay, so validations remain comparable.
        self.prepare(step)

    def state(self) -> dict[str, Any]:
        return {
            "weights": {k: torch.tensor(v, dtype=torch.float64) for k, v in self._weights.items()},
            "reference_step": self.learner.reference.step,
            "reference_score": self._reference_score,
            "rounds": self._rounds.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._weights = {split: weights.tolist() for split, weights in state["weights"].items()}
        self.learner.reference.move_to(state["reference_step"])
        self._reference_score = state["reference_score"]
        self._rounds.load_state(state["rounds"])
        if self._rounds.begun:
            self._logs.include(*self._rounds.as_logs())

    @property
    def _steps(self) -> range:
        return self._rounds.steps(self.schedule.total_steps)

    def _compute_reference(self, split: str, rows: Iterable[int]) -> None:
        missing = [(split, row) for row in rows if (split, row) not in self._reference_logprobs]
        if self._cache and missing:
            groups = [self._logs.answers[split][row].group for _, row in missing]
            logprobs = self.learner.reference.cached_logprobs(groups, self._cache)
            self._reference_logprobs |= dict(zip(missing, logprobs, strict=True))
            self.learner.reference.release()

    def _experience(self, split: str, row: int) -> Experience:
        answer = self._logs.answers[split][row]
        return Experience(
            answer.group,
            torch.tensor(self._sampler.token_weights(answer, self._weights[split][row])),
            self._reference_logprobs.get((split, row), UNKNOWN),
            sentences=torch.tensor(answer.sentence_numbers()),
            rewards=torch.tensor([answer.reward]),
        )

    def _next_round(self, step: int) -> tuple[Metrics, list[Output]]:
        rounds = self._rounds
        earlier = rounds.sampled.copy(), self._weights
        metrics, samples = rounds.begin()
        message = "Round %d of %d: its answers have a mean reward of %.3g."
        log.info(message, rounds.begun, rounds.count, metrics["reward"])
        try:
            self._logs.include(*rounds.as_logs())
            self._weights = self._logs.weights(nullcontext(self.learner.generator))
            self.prepare(step)
        except Exception:  # The loop saves the state, which must not hold half a round.
            rounds.sampled, self._weights = earlier
            raise
        return metrics, samples
