"""Offline RL: logged answers, weighted by their reward or their advantage."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upweight.data.records import Group
from upweight.data.splits import HeldOut, Splits
from upweight.errors import UserError
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.kl import token_kl
from upweight.losses.offline import OBJECTIVES, offline_loss
from upweight.losses.records import Loss
from upweight.methods import baseline
from upweight.methods.base import Job, Measured, PolicyMethod, require_answers
from upweight.methods.logs import (
    all_rewards,
    fit_scaling,
    has_rewards,
    logged_answers,
    with_rewards,
)
from upweight.models.policy import Policy
from upweight.settings.train import TrainSettings
from upweight.training.method import Update
from upweight.training.order import WeightedDraws, shuffled_batch

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Draw:
    group: Group
    weight: float
    token_weights: Tensor
    reference_logprobs: Tensor | None


class Offline(PolicyMethod[Draw]):
    selects_on = "weighted_nll"

    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        weight = OBJECTIVES[settings.method].weight
        can_score = any(spec.train for spec in settings.reward)
        if weight != "one" and not has_rewards(splits.train) and not can_score:
            raise UserError(
                f"{settings.method} needs a reward for each answer, and {settings.data} has no "
                "column of them. Name it with --reward-column, or pass --reward to score them."
            )
        rewards = set(all_rewards(splits.train))
        if weight == "advantage" and len(rewards) == 1 and not can_score:
            raise UserError(
                f"Every reward is {rewards.pop():g}, so no answer has a positive advantage. "
                "Give rewards that differ, or use --method nll."
            )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._objective = OBJECTIVES[self.settings.method]
        penalized = bool(self.settings.kl_weight)
        self._live_reference = penalized and self.settings.kl_estimator == "full"
        self._cached_reference = not self._live_reference and (penalized or self._objective.ratio)
        self._read_logs()
        # Signed weights by split: 1, the reward or the advantage.
        self._weights: dict[str, list[float]] = {}
        self._reference_merit: float | None = None
        self._reference_logprobs: dict[int, Tensor] = {}

    def prepare(self, step: int) -> None:
        self._weights = self._weights or self._weigh(self.reference.active())
        self._plan_draws()
        if self._cached_reference:
            steps = range(step, self.total_steps)
            drawn = sorted({row for step in steps for row in self._rows_at(step)[0]})
            groups = [self._answers["train"][row].group for row in drawn]
            logprobs = self.reference.cached_logprobs(groups, self.job.cache)
            self._reference_logprobs = dict(zip(drawn, logprobs, strict=True))
        self.reference.release()

    def update(self, step: int) -> Update[Draw]:
        rows, drawn = self._rows_at(step)
        draws = [self._draw(row) for row in rows]
        return Update(draws, drawn, {"weight": sum(max(d.weight, 0) for d in draws) / drawn})

    def loss(self, items: Sequence[Draw]) -> Loss:
        settings, device = self.settings, self.hardware.device
        groups = [draw.group for draw in items]
        reference_states = None
        if self._live_reference:
            with self.reference.active() as reference:
                reference_states = reference.states(groups)
        scores = self.policy.score(groups, reference=reference_states)
        cached = [draw.reference_logprobs for draw in items if draw.reference_logprobs is not None]
        reference_logprobs = pad_sequence(cached, batch_first=True).to(device) if cached else None
        kl = scores.kl
        if settings.kl_weight and reference_logprobs is not None:
            kl = token_kl(settings.kl_estimator, scores.logprobs, reference_logprobs, scores.mask)
        weights = pad_sequence([draw.token_weights for draw in items], batch_first=True).to(device)
        return offline_loss(
            self._objective,
            scores.logprobs,
            scores.mask,
            weights,
            reference_logprobs,
            settings.clip_range,
            settings.kl_weight or 0.0,
            kl,
        )

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        """The mean of weight · NLL over the answers that training would draw."""
        answers = zip(self._answers[split], self._weights[split], strict=True)
        counted = [(answer, w) for answer, w in answers if self._eligible(answer.preferred)]
        if not (weighted := [(answer, w) for answer, w in counted if answer.worth(w) > 0]):
            return Measured()
        logprobs = self.policy.logprobs([answer.group for answer, _ in weighted])
        losses = [
            -row.dot(row.new_tensor(answer.token_weights(weight))).item()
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
        return super().state() | {
            "weights": {k: torch.tensor(v, dtype=torch.float64) for k, v in self._weights.items()},
            "reference_step": self.reference.step,
            "reference_merit": self._reference_merit,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._weights = {split: weights.tolist() for split, weights in state["weights"].items()}
        self.reference.move_to(state["reference_step"])
        self._reference_merit = state["reference_merit"]

    def _read_logs(self) -> None:
        job, weight = self.job, self._objective.weight
        splits = {"train": job.splits.train, "val": job.splits.val, "test": job.splits.test}
        scale = None
        if weight != "one":
            splits = {name: with_rewards(examples, job) for name, examples in splits.items()}
            self._scaling = fit_scaling(splits["train"], job, compare=weight == "advantage")
            scale = self._scaling.logged
            log.info(scale.describe())
        self._answers = {
            name: logged_answers(
                examples, self.tokenized(examples, name == "train"), scale, self.policy.codec
            )
            for name, examples in splits.items()
        }
        logged = sum(len(example.completions) for example in splits["train"])
        if unscored := logged - len(self._answers["train"]):
            log.warning("Left out %d answers that have no reward.", unscored)

    def _refresh(self, step: int, merit: float) -> None:
        """Make the policy the reference, if there is still something to learn against it."""
        if step == self.total_steps:
            return
        weights = self._weigh(nullcontext(self.policy))["train"]
        if not any(self._drawable(weights)):
            log.warning("No logged answer beats update %d's model, so the reference stays.", step)
            return
        log.info("The model of update %d is the new reference.", step)
        self.reference.move_to(step)
        self._reference_merit = merit
        self._weights["train"] = weights  # Held-out ones stay, so validations remain comparable.
        self.prepare(step)

    def _weigh(self, reference: AbstractContextManager[Policy]) -> dict[str, list[float]]:
        answers = self._answers
        if self._objective.weight != "advantage":
            return {split: [row.reward for row in rows] for split, rows in answers.items()}
        held_out = [*answers["val"], *answers["test"]]
        with reference as model:
            flat = baseline.advantages(model, answers["train"], held_out, self._scaling, self.job)
        remaining = iter(flat)
        return {split: list(islice(remaining, len(rows))) for split, rows in answers.items()}

    def _draw(self, row: int) -> Draw:
        answer, weight = self._answers["train"][row], self._weights["train"][row]
        by_token = torch.tensor(answer.token_weights(weight))
        return Draw(answer.group, answer.worth(weight), by_token, self._reference_logprobs.get(row))

    def _eligible(self, preferred: bool) -> bool:
        return preferred or self.settings.sampling == "all_priority"

    def _drawable(self, weights: Sequence[float]) -> list[float]:
        rows = zip(self._answers["train"], weights, strict=True)
        return [max(answer.worth(w), 0) * self._eligible(answer.preferred) for answer, w in rows]

    def _plan_draws(self) -> None:
        settings, answers = self.settings, self._answers["train"]
        weights = self._drawable(self._weights["train"])
        kept = sum(weight > 0 for weight in weights)
        by_advantage = self._objective.weight == "advantage"
        if not kept:
            raise UserError(
                f"No answer has a positive {'advantage' if by_advantage else 'reward'}, so there "
                "is nothing to learn. Check the rewards with `upweight inspect`, or try "
                "--sampling all_priority or --value-source logs."
            )
        self._preferred = [row for row, answer in enumerate(answers) if answer.preferred]
        uniform = settings.sampling == "good_random"
        self._draws = WeightedDraws([float(w > 0) for w in weights] if uniform else weights)
        if by_advantage:
            signed = zip(answers, self._weights["train"], strict=True)
            pool = [answer.worth(w) for answer, w in signed if self._eligible(answer.preferred)]
            self.advantage_stats = AdvantageStats.of(pool)
            log.info(
                f"{kept:,} of {len(pool):,} answers ({kept / len(pool):.0%}) beat the baseline."
            )
        preferred = max(len(self._preferred), 1)
        budgeted = settings.steps is None or settings.shrink_steps
        shrinks = by_advantage and settings.sampling != "none" and budgeted
        self.plan(preferred, share=kept / preferred if shrinks else 1.0)

    def _rows_at(self, step: int) -> tuple[list[int], int]:
        """The rows of an update that can have a gradient, and the number drawn."""
        size, seed = self.settings.batch_size, self.settings.seed
        if self.settings.sampling != "none":
            return self._draws.batch(size, seed, step), size
        rows = [self._preferred[i] for i in shuffled_batch(len(self._preferred), size, seed, step)]
        answers, weights = self._answers["train"], self._weights["train"]
        kept = [r for r in rows if answers[r].worth(weights[r]) > 0 or self.settings.kl_weight]
        return kept, len(rows)
