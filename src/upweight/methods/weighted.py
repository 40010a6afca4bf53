"""A-LoL and its family: imitate logged answers, each as far as its reward or advantage says."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from upweight.data.splits import HeldOut
from upweight.errors import UserError
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.kl import token_kl
from upweight.losses.offline import OBJECTIVES, offline_loss
from upweight.losses.records import Loss
from upweight.methods.base import Job, Measured
from upweight.methods.logs import LoggedAnswer
from upweight.methods.offline import Draw, Offline
from upweight.training.order import WeightedDraws, shuffled_batch

_WITH_LOGS = (
    "Check the rewards with `upweight inspect`, or try --sampling all_priority or "
    "--value-source logs."
)
_WITH_ROUNDS = "Raise --samples or --rollout-size, or use a_reg, which waits for a later round."

log = logging.getLogger(__name__)


class Weighted(Offline):
    selects_on = "weighted_nll"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._objective = OBJECTIVES[self.settings.method]
        penalized = bool(self.settings.kl_weight)
        self._live_reference = penalized and self.settings.kl_estimator == "full"
        self.caches_reference = not self._live_reference and (penalized or self._objective.ratio)
        self._reference_merit: float | None = None

    def plan_draws(self) -> tuple[int, float]:
        settings, answers = self.settings, self.answers["train"]
        weights = self._drawable(self.weights["train"])
        kept = sum(weight > 0 for weight in weights)
        by_advantage = settings.weighs_by == "advantage"
        if not kept:
            remedy = _WITH_ROUNDS if settings.rounds else _WITH_LOGS
            raise UserError(
                f"No answer has a positive {settings.weighs_by}, so there is nothing to learn. "
                + remedy
            )
        self._preferred = [row for row, answer in enumerate(answers) if answer.preferred]
        uniform = settings.sampling == "good_random"
        self._draws = WeightedDraws([float(w > 0) for w in weights] if uniform else weights)
        if by_advantage:
            signed = zip(answers, self.weights["train"], strict=True)
            pool = [answer.worth(w) for answer, w in signed if self._eligible(answer)]
            self.advantage_stats = AdvantageStats.of(pool)
            log.info(
                f"{kept:,} of {len(pool):,} answers ({kept / len(pool):.0%}) beat the baseline."
            )
        preferred = max(len(self._preferred), 1)
        return preferred, kept / preferred if settings.budget_shrinks else 1.0

    def rows_at(self, step: int) -> tuple[list[int], int]:
        size, seed = self.settings.batch_size, self.settings.seed
        if self.settings.sampling != "none":
            return self._draws.batch(size, seed, step), size
        step -= self.rounds.steps(self.total_steps).start
        rows = [self._preferred[i] for i in shuffled_batch(len(self._preferred), size, seed, step)]
        answers, weights = self.answers["train"], self.weights["train"]
        kept = [r for r in rows if answers[r].worth(weights[r]) > 0 or self.settings.kl_weight]
        return kept, len(rows)

    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]:
        return answer.positive_weights(weight)

    def loss(self, items: Sequence[Draw]) -> Loss:
        settings, groups = self.settings, [draw.group for draw in items]
        reference_states = None
        if self._live_reference:
            with self.reference.active() as reference:
                reference_states = reference.states(groups)
        scores = self.policy.score(groups, reference=reference_states)
        cached = [draw.reference_logprobs for draw in items if draw.reference_logprobs is not None]
        reference_logprobs = self.padded(cached) if cached else None
        kl = scores.kl
        if settings.kl_weight and reference_logprobs is not None:
            kl = token_kl(settings.kl_estimator, scores.logprobs, reference_logprobs, scores.mask)
        return offline_loss(
            self._objective,
            scores.logprobs,
            scores.mask,
            self.padded([draw.token_weights for draw in items]),
            reference_logprobs,
            settings.clip_range,
            settings.kl_weight or 0.0,
            kl,
        )

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        """The mean of weight · NLL over the answers that training would draw."""
        answers = zip(self.answers[split], self.weights.get(split, ()), strict=True)
        counted = [(answer, w) for answer, w in answers if self._eligible(answer)]
        if not (weighted := [(answer, w) for answer, w in counted if answer.worth(w) > 0]):
            return Measured()
        logprobs = self.policy.logprobs([answer.group for answer, _ in weighted])
        losses = [
            -row.dot(row.new_tensor(answer.positive_weights(weight))).item()
            for (answer, weight), row in zip(weighted, logprobs, strict=True)
        ]
        return Measured({"weighted_nll": sum(losses) / len(counted)})

    def after_new_best(self, step: int, merit: float) -> None:
        threshold = self.settings.refresh_threshold
        if self._reference_merit is None:
            self._reference_merit = merit
        elif threshold is not None and merit > self._reference_merit + threshold:
            self._refresh(step, merit)

    def state(self) -> dict[str, Any]:
        return super().state() | {"reference_merit": self._reference_merit}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._reference_merit = state["reference_merit"]

    def _refresh(self, step: int, merit: float) -> None:
        """Make the policy the reference, if there is still something to learn against it."""
        if step == self.total_steps:
            return
        weights = self.weigh(nullcontext(self.policy))["train"]
        if not any(self._drawable(weights)):
            log.warning("No logged answer beats update %d's model, so the reference stays.", step)
            return
        log.info("The model of update %d is the new reference.", step)
        self.move_reference(step)
        self._reference_merit = merit
        self.weights["train"] = weights  # Held-out ones stay, so validations remain comparable.
        self.prepare(step)

    def _eligible(self, answer: LoggedAnswer) -> bool:
        return answer.preferred or self.settings.sampling == "all_priority"

    def _drawable(self, weights: Sequence[float]) -> list[float]:
        rows = zip(self.answers["train"], weights, strict=True)
        return [max(answer.worth(w), 0) * self._eligible(answer) for answer, w in rows]
