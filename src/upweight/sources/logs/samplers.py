"""Which logged answers an update takes, and what weight their tokens get."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from upweight.errors import UserError
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.settings.sources import DrawSettings
from upweight.sources.logs.answers import LoggedAnswer
from upweight.training.loader import mean_loss
from upweight.training.order import WeightedDraws
from upweight.training.schedule import Schedule

Answers = Sequence[LoggedAnswer]

_WITH_LOGS = (
    "Check the rewards with `upweight inspect`, or try --sampling all_priority or "
    "--value-source logs."
)
_WITH_ROUNDS = "Raise --samples or --rollout-size, or use a_reg, which waits for a later round."

log = logging.getLogger(__name__)


class LogSampler(Protocol):
    """A way to draw logged answers. `weights` are signed, one for each answer."""

    validates_on_loss: bool

    def plan(self, answers: Answers, weights: Sequence[float]) -> AdvantageStats | None:
        """Get ready to draw from these and, unless rounds have done so, plan the schedule."""

    def rows(self, step: int, first_step: int) -> tuple[list[int], int]:
        """An update's rows that can have a gradient, and the number drawn.

        `first_step` is that of the round.
        """

    def counts(self, answer: LoggedAnswer) -> bool:
        """Whether an answer is of a kind that may be drawn."""

    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]: ...

    def held_out_metrics(
        self, batch: Batch, loss: LossFunction, count: int
    ) -> dict[str, float]: ...


@dataclass
class ShuffledSampler:
    """Shuffled passes over every answer, the bad ones too."""

    schedule: Schedule
    val_metric: str
    in_rounds: bool
    validates_on_loss = True

    def plan(self, answers: Answers, weights: Sequence[float]) -> AdvantageStats:
        # Measured in their own spread, weights let one --kl-weight suit rewards of any scale.
        spread = math.sqrt(fmean(map(LoggedAnswer.mean_square, answers, weights)))
        if not spread and not self.in_rounds:
            raise UserError(
                "No answer is better or worse than is usual for its prompt, so there is nothing to "
                "learn. If these are the right answers, imitate them with --method nll, or have "
                "the --reward score the model's own with --rounds 4."
            )
        if not spread:
            log.warning("No answer is better than another so far. Try more --samples.")
        self._spread, self._count = spread or 1.0, len(answers)
        if not self.in_rounds:
            self.schedule.plan(self._count)
        return AdvantageStats.of(weights)

    def rows(self, step: int, first_step: int) -> tuple[list[int], int]:
        rows = self.schedule.rows(self._count, step - first_step)
        return rows, len(rows)

    def counts(self, answer: LoggedAnswer) -> bool:
        return True

    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]:
        return [each / self._spread for each in answer.token_weights(weight)]

    def held_out_metrics(self, batch: Batch, loss: LossFunction, count: int) -> dict[str, float]:
        return {self.val_metric: mean_loss(loss, batch, count)}


@dataclass
class PrioritySampler:
    """A-LoL's draws: only answers of positive weight are imitated."""

    schedule: Schedule
    settings: DrawSettings
    weight: str
    shrinks: bool
    """Whether the share of answers that are kept scales the updates down."""
    keeps_unweighted: bool
    """Whether a pass keeps answers without weight, which a KL penalty still has a gradient on."""
    in_rounds: bool
    validates_on_loss = False

    def plan(self, answers: Answers, weights: Sequence[float]) -> AdvantageStats | None:
        self._priorities, self._preferred, pool = [], [], []
        for row, (answer, weight) in enumerate(zip(answers, weights, strict=True)):
            priority = answer.priority(weight)
            self._priorities.append(max(priority, 0) * self.counts(answer))
            self._preferred += [row] * answer.preferred
            pool += [priority] * self.counts(answer)
        if not (kept := sum(priority > 0 for priority in pool)):
            raise UserError(
                f"No answer has a positive {self.weight}, so there is nothing to learn. "
                + (_WITH_ROUNDS if self.in_rounds else _WITH_LOGS)
            )
        uniform = self.settings.sampling == "good_random"
        self._draws = WeightedDraws([float(p > 0) if uniform else p for p in self._priorities])
        if not self.in_rounds:
            preferred = max(len(self._preferred), 1)
            self.schedule.plan(preferred, share=kept / preferred if self.shrinks else 1.0)
        if self.weight != "advantage":
            return None
        share = f"{kept:,} of {len(pool):,} answers ({kept / len(pool):.0%})"
        log.info("%s are better than is usual for their prompt, and are imitated.", share)
        return AdvantageStats.of(pool)

    def rows(self, step: int, first_step: int) -> tuple[list[int], int]:
        size = self.schedule.budget.batch_size
        if self.settings.sampling != "none":
            return self._draws.batch(size, self.schedule.seed, step), size
        rows = [
            self._preferred[i] for i in self.schedule.rows(len(self._preferred), step - first_step)
        ]
        return [row for row in rows if self._priorities[row] > 0 or self.keeps_unweighted], len(
            rows
        )

    def counts(self, answer: LoggedAnswer) -> bool:
        return answer.preferred or self.settings.sampling == "all_priority"

    def token_weights(self, answer: LoggedAnswer, weight: float) -> list[float]:
        return [max(each, 0.0) for each in answer.token_weights(weight)]

    def held_out_metrics(self, batch: Batch, loss: LossFunction, count: int) -> dict[str, float]:
        """Not the loss itself, whose importance weights would reward a model for forgetting."""
        return {"weighted_nll": -batch.sum(batch.advantages * batch.logprobs).sum().item() / count}
