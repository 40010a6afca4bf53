"""What the offline methods share: logged answers, their weights, and the rounds that add more."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.methods import baseline
from upweight.methods.base import Job, PolicyMethod, require_answers
from upweight.methods.logbook import Logbook
from upweight.methods.logs import (
    LoggedAnswer,
    all_rewards,
    has_rewards,
)
from upweight.methods.rounds import Rounds, answers_seen
from upweight.models.policy import Policy
from upweight.settings.train import TrainSettings
from upweight.training.method import Update

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Draw:
    answer: LoggedAnswer
    weight: float
    token_weights: Tensor
    reference_logprobs: Tensor | None

    @property
    def group(self) -> Group:
        return self.answer.group


class Offline(PolicyMethod[Draw]):
    caches_reference = True
    """Whether the loss needs the reference's log-probs of the drawn answers."""

    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        if settings.rounds:
            return
        require_answers(settings, splits)
        can_score = settings.trains_on_reward
        if settings.weighs_by != "one" and not has_rewards(splits.train) and not can_score:
            raise UserError(
                f"{settings.method} needs a reward for each answer, and {settings.data} has no "
                "column of them. Name it with --reward-column, or pass --reward to score them."
            )
        rewards = set(all_rewards(splits.train))
        if settings.weighs_by == "advantage" and len(rewards) == 1 and not can_score:
            raise UserError(
                f"Every reward is {rewards.pop():g}, so no answer has a positive advantage. "
                "Give rewards that differ, or use --method nll."
            )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.rounds = Rounds(self.policy, job)
        self.weights: dict[str, list[float]] = {}
        """By split, each answer's signed weight: 1, its reward or its advantage."""
        self._logs = Logbook(job, self.policy.codec, self.tokenized)
        self._reference_logprobs: dict[int, Tensor] = {}
        if self.rounds.count:
            logged, prompts = len(self.answers["train"]), len(job.splits.train)
            self.plan(answers_seen(self.settings, logged, prompts))

    @property
    def answers(self) -> Mapping[str, Sequence[LoggedAnswer]]:
        return self._logs.answers

    @abstractmethod
    def plan_draws(self) -> tuple[int, float]:
        """Get ready to draw by `weights`. Returns a pass's answers, and the share of it to make."""

    @abstractmethod
    def rows_at(self, step: int) -> tuple[list[int], int]:
        """The rows of an update that can have a gradient, and the number drawn."""

    @abstractmethod
    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]: ...

    def prepare(self, step: int) -> None:
        if self.rounds.count and not self.rounds.begun:
            return
        self.weights = self.weights or self.weigh(self.reference.active())
        answers, share = self.plan_draws()
        if not self.rounds.count:
            self.plan(answers, share=share)
        if self.caches_reference:
            steps = range(step, self.rounds.steps(self.total_steps).stop)
            drawn = {row for step in steps for row in self.rows_at(step)[0]}
            missing = sorted(drawn - self._reference_logprobs.keys())
            groups = [self.answers["train"][row].group for row in missing]
            logprobs = self.reference.cached_logprobs(groups, self.job.cache)
            self._reference_logprobs |= dict(zip(missing, logprobs, strict=True))
        self.reference.release()

    def update(self, step: int) -> Update[Draw]:
        figures = self._next_round(step) if self._is_round_over(step) else {}
        rows, drawn = self.rows_at(step)
        draws = [self.draw("train", row, self._reference_logprobs.get(row)) for row in rows]
        figures["weight"] = sum(max(draw.weight, 0) for draw in draws) / drawn
        if self.rounds.count:
            figures["round"] = self.rounds.begun
        return Update(draws, drawn, figures)

    def draw(self, split: str, row: int, reference_logprobs: Tensor | None) -> Draw:
        answer, weight = self.answers[split][row], self.weights[split][row]
        by_token = torch.tensor(self.token_weights(answer, weight))
        return Draw(answer, answer.worth(weight), by_token, reference_logprobs)

    def weigh(self, to_beat: AbstractContextManager[Policy]) -> dict[str, list[float]]:
        """`to_beat` gives the model whose answers set the baseline, if one is needed."""
        answers = self.answers
        if self.settings.weighs_by != "advantage":
            return {split: [row.reward for row in rows] for split, rows in answers.items()}
        assert self._logs.scaling
        held_out = [*answers["val"], *answers["test"]]
        with to_beat as model:
            flat = baseline.advantages(
                model, answers["train"], held_out, self._logs.scaling, self.job
            )
        remaining = iter(flat)
        return {split: list(islice(remaining, len(rows))) for split, rows in answers.items()}

    def move_reference(self, step: int | None) -> None:
        self.reference.move_to(step)
        self._reference_logprobs = {}

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "weights": {k: torch.tensor(v, dtype=torch.float64) for k, v in self.weights.items()},
            "reference_step": self.reference.step,
            "rounds": self.rounds.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self.weights = {split: weights.tolist() for split, weights in state["weights"].items()}
        self.move_reference(state["reference_step"])
        self.rounds.load_state(state["rounds"])
        if self.rounds.begun:
            self._logs.include(self.rounds.examples(), self.rounds.groups())

    def _is_round_over(self, step: int) -> bool:
        return step >= self.rounds.steps(self.total_steps).stop

    def _next_round(self, step: int) -> dict[str, float | str]:
        earlier = self.rounds.sampled.copy(), self.weights
        figures = self.rounds.begin()
        log.info(
            "Round %d of %d: its answers have a mean reward of %.3g.",
            *(self.rounds.begun, self.rounds.count, figures["reward"]),
        )
        try:
            self._logs.include(self.rounds.examples(), self.rounds.groups())
            self.weights = self.weigh(nullcontext(self.policy))
            self.prepare(step)
        except Exception:  # The loop saves the state, which must not hold half a round.
            self.rounds.sampled, self.weights = earlier
            raise
        return figures
