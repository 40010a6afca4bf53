"""Logged answers as the offline loader's rows: which are drawn, and with what weights."""

import logging
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.data.splits import HeldOut
from upweight.errors import UserError
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.runtime.cache import digest
from upweight.runtime.terminal import counted, inflected
from upweight.settings.sources import DrawSettings
from upweight.sources.logs.answers import LoggedAnswer
from upweight.sources.logs.dataset import LogDataset
from upweight.sources.logs.rounds import Rounds
from upweight.sources.offline import Pool, Rows
from upweight.training.collector import Metrics
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import mean_loss
from upweight.training.order import WeightedDraws

Answers = Sequence[LoggedAnswer]

log = logging.getLogger(__name__)


@dataclass
class LogRows(Rows):
    """A row is one answer with its weight. Rounds add rows, and have all weighed again."""

    learner: PolicyLearner
    logs: LogDataset
    rounds: Rounds
    seen_in_rounds: int
    """How many answers an epoch covers, over all rounds."""
    _weights: dict[str, list[float]] = field(default_factory=dict, init=False)
    _reference_score: float | None = field(default=None, init=False)

    @abstractmethod
    def _pool(self, answers: Answers, weights: Sequence[float]) -> Pool: ...

    @abstractmethod
    def _trained_weights(self, weights: Tensor) -> Tensor: ...

    def pool(self) -> Pool:
        if self.rounds.count and not self.rounds.begun:
            return Pool((), self.seen_in_rounds)
        self._weights = self._weights or self.logs.weights(self.learner.reference_generator())
        pool = self._pool(self.logs.answers["train"], self._weights["train"])
        return replace(pool, per_epoch=self.seen_in_rounds) if self.rounds.count else pool

    def group(self, split: str, row: int) -> Group:
        return self.logs.answers[split][row].group

    def experience(self, split: str, row: int) -> Experience:
        answer = self.logs.answers[split][row]
        weights = torch.tensor(answer.token_weights(self._weights[split][row]), dtype=torch.float64)
        return Experience(
            answer.group,
            advantages=self._trained_weights(weights).float(),
            sentences=torch.tensor(answer.sentence_numbers()),
            rewards=torch.tensor([answer.reward]),
        )

    def metrics(self, rows: Sequence[int], drawn: int) -> Metrics:
        answers, weights = self.logs.answers["train"], self._weights["train"]
        weight = sum(max(answers[row].priority(weights[row]), 0) for row in rows) / drawn
        return {"weight": weight, **({"round": self.rounds.begun} if self.rounds.count else {})}

    def steps(self, total: int) -> range:
        return self.rounds.steps(total)

    @contextmanager
    def next_round(self) -> Iterator[tuple[Metrics, list[Output]]]:
        rounds = self.rounds
        earlier = rounds.sampled.copy(), self._weights
        metrics, samples = rounds.begin()
        message = "Round %d of %d: its answers have a mean reward of %.3g."
        log.info(message, rounds.begun, rounds.count, metrics["reward"])
        try:
            self.logs.include(*rounds.as_logs())
            self._weights = self.logs.weights(nullcontext(self.learner.generator))
            yield metrics, samples
        except Exception:  # The loop saves the state, which must not hold half a round.
            rounds.sampled, self._weights = earlier
            raise

    def state(self) -> dict[str, Any]:
        return {
            "weights": {k: torch.tensor(v, dtype=torch.float64) for k, v in self._weights.items()},
            "reference_step": self.learner.reference.step,
            "reference_score": self._reference_score,
            "rounds": self.rounds.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._weights = {split: weights.tolist() for split, weights in state["weights"].items()}
        self.learner.reference.move_to(state["reference_step"])
        self._reference_score = state["reference_score"]
        self.rounds.load_state(state["rounds"])
        if self.rounds.begun:
            self.logs.include(*self.rounds.as_logs())


@dataclass
class AllAnswers(LogRows):
    """Shuffled passes over every answer, the bad ones too."""

    val_metric: str

    def held_out(self, split: HeldOut) -> range:
        return range(len(self.logs.answers[split]))

    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        return Measured({self.val_metric: mean_loss(loss, batch, len(batch.mask))})

    def _pool(self, answers: Answers, weights: Sequence[float]) -> Pool:
        # Dividing by the weights' root mean square lets one --kl-weight suit rewards of any scale.
        spread = math.sqrt(fmean(map(LoggedAnswer.mean_square, answers, weights)))
        if not spread and not self.rounds.count:
            raise UserError(
                "No answer is better or worse than is usual for its prompt, so there is nothing to "
                "learn. If these are the right answers, use --method sft --imitate all, or have "
                "the --reward score the model's own with --rounds 4."
            )
        if not spread:
            log.warning("No answer is better than another so far. Try more --samples.")
        self._spread = spread or 1.0
        return Pool(range(len(answers)), len(answers), advantages=AdvantageStats.of(weights))

    def _trained_weights(self, weights: Tensor) -> Tensor:
        return weights / self._spread


@dataclass
class GoodAnswers(LogRows):
    """A-LoL's draws: only answers of positive weight are imitated."""

    settings: DrawSettings
    weight: str
    shrinks: bool
    """Whether the share of answers with a positive weight scales the number of updates down."""
    has_kl: bool
    """A KL penalty has a gradient even on answers without weight, so passes keep them."""
    validates_with_reference = False

    def held_out(self, split: HeldOut) -> list[int]:
        return self._positive(split, self._weights.get(split, ()))

    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        """Not the loss itself, whose importance weights would reward a model for forgetting."""
        count = sum(map(self._may_draw, self.logs.answers[split]))
        nlls = -batch.sum(batch.advantages * batch.logprobs)
        by_prompt: dict[str, float] = defaultdict(float)
        for row, nll in zip(self.held_out(split), nlls.tolist(), strict=True):
            by_prompt[digest(list(self.group(split, row).prompt))] += nll
        mean = nlls.sum().item() / count
        return Measured({"weighted_nll": mean}, by_prompt={"weighted_nll": by_prompt})

    def refresh(self, step: int, score: float, is_last: bool) -> bool:
        """If the model beats the reference by --refresh-threshold, and has more to learn."""
        if self._reference_score is None:
            self._reference_score = score
            return False
        threshold = self.settings.refresh_threshold
        if threshold is None or score <= self._reference_score + threshold or is_last:
            return False
        weights = self.logs.weights(nullcontext(self.learner.generator))["train"]
        if not self._positive("train", weights):
            log.warning("No logged answer beats update %d's model, so the reference stays.", step)
            return False
        log.info("The model of update %d is the new reference.", step)
        self.learner.reference.move_to(step)
        # Held-out weights stay, so that validations remain comparable.
        self._weights["train"], self._reference_score = weights, score
        return True

    def _pool(self, answers: Answers, weights: Sequence[float]) -> Pool:
        priorities, preferred, drawable = [], [], []
        for row, (answer, weight) in enumerate(zip(answers, weights, strict=True)):
            priority = answer.priority(weight)
            priorities.append(max(priority, 0) * self._may_draw(answer))
            preferred += [row] * answer.preferred
            drawable += [priority] * self._may_draw(answer)
        if not (kept := sum(priority > 0 for priority in drawable)):
            remedy = (
                "Raise --samples or --rollout-size, or use a_reg, which waits for a later round."
                if self.rounds.count
                else "Check the rewards with `upweight inspect`, or try --sampling all_priority"
                + (" or --value-source logs." if self.weight == "advantage" else ".")
            )
            raise UserError(
                f"No answer has a positive {self.weight}, so there is nothing to learn. {remedy}"
            )
        count = max(len(preferred), 1)
        pool = Pool(preferred, count, share=kept / count if self.shrinks else 1.0)
        if self.weight == "advantage":
            share = f"{kept:,} of {counted(len(drawable), 'answer')} ({kept / len(drawable):.0%})"
            are, their = inflected(kept, "is", "are"), inflected(kept, "its", "their")
            log.info(f"{share} {are} better than is usual for {their} prompt, and {are} imitated.")
            pool = replace(pool, advantages=AdvantageStats.of(drawable))
        if self.settings.sampling == "good_random":
            priorities = [float(priority > 0) for priority in priorities]
        if self.settings.draws_by_weight:
            return replace(pool, rows=WeightedDraws(priorities))
        unweighted = {row for row in preferred if not (priorities[row] or self.has_kl)}
        return replace(pool, without_gradient=unweighted)

    def _trained_weights(self, weights: Tensor) -> Tensor:
        return weights.clamp(min=0)

    def _may_draw(self, answer: LoggedAnswer) -> bool:
        return answer.preferred or self.settings.sampling == "all_priority"

    def _positive(self, split: str, weights: Sequence[float]) -> list[int]:
        """The rows that may be drawn and have something to imitate."""
        weighed = enumerate(zip(self.logs.answers[split], weights, strict=True))
        return [row for row, (one, w) in weighed if self._may_draw(one) and one.priority(w) > 0]
