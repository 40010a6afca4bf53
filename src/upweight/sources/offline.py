"""The loader of every offline policy method: it tokenizes, draws, and caches the reference."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Example, Group
from upweight.data.splits import HeldOut, Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.evaluation.measures import Measured
from upweight.evaluation.records import Output
from upweight.evaluation.summary import AdvantageStats
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.models.layers.written_tokens import tokenize_once
from upweight.runtime.cache import Cache
from upweight.runtime.terminal import counted
from upweight.sources.source import Selection
from upweight.training.collector import Metrics
from upweight.training.experience import UNKNOWN, Experience
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Loader, Update
from upweight.training.order import WeightedDraws
from upweight.training.rounding import equals_reference
from upweight.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pool:
    """The training rows that updates are drawn from."""

    rows: Sequence[int] | WeightedDraws
    """Taken in shuffled passes, or drawn with replacement."""
    per_epoch: int
    share: float = 1.0
    """Scales the number of updates down."""
    without_gradient: Container[int] = ()
    """These count in an update's size, but get no forward pass."""
    advantages: AdvantageStats | None = None


class Rows(ABC):
    """How a source's data becomes weighted groups. A row is what --batch-size counts."""

    validates_with_reference = True

    @abstractmethod
    def pool(self) -> Pool: ...

    @abstractmethod
    def held_out(self, split: HeldOut) -> Sequence[int]: ...

    @abstractmethod
    def group(self, split: str, row: int) -> Group: ...

    @abstractmethod
    def experience(self, split: str, row: int) -> Experience:
        """The row's group with its weights or labels. The loader adds the reference."""

    @abstractmethod
    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        """`batch` holds all the `held_out` rows."""

    def mismatched(self, split: str, rows: Sequence[int]) -> list[Group]:
        """A group for each row on which to estimate the policy's KL, if the loss needs that."""
        return []

    def metrics(self, rows: Sequence[int], drawn: int) -> Metrics:
        return {}

    def steps(self, total: int) -> range:
        """The steps that draw from the current pool. A new round begins after them."""
        return range(total)

    def next_round(self) -> AbstractContextManager[tuple[Metrics, list[Output]]]:
        """Adds sampled rows, and takes them back if the block raises."""
        raise NotImplementedError

    def refresh(self, step: int, score: float, is_last: bool) -> bool:
        """Given a new best model. Returns whether it became the reference."""
        return False

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        return


class SelectedRows(Rows):
    """Each row is some of an example's answers. All are trained on, in shuffled passes."""

    _selections: Mapping[str, Sequence[Selection]]
    """By split."""

    def __init__(self, codec: TextCodec, splits: Splits) -> None:
        self._examples, self._groups = splits.by_name, tokenized(codec, splits.by_name)

    def pool(self) -> Pool:
        return Pool(range(count := len(self._selections["train"])), count)

    def held_out(self, split: HeldOut) -> range:
        return range(len(self._selections[split]))

    def group(self, split: str, row: int) -> Group:
        example, places = self._selections[split][row]
        return self._groups[split][example].select(*places)


def tokenized(
    codec: TextCodec, splits: Mapping[str, Sequence[Example]]
) -> dict[str, Sequence[Group]]:
    """A group for each example of each split. Reports what was cut from the training data."""
    found = {name: tokenize_once(codec, examples) for name, examples in splits.items()}
    if (train := found["train"]).cut_prompts or train.cut_completions:
        log.info(
            f"Cut {counted(train.cut_prompts, 'prompt')} and "
            f"{counted(train.cut_completions, 'answer')} to --max-prompt-tokens and "
            "--max-completion-tokens."
        )
    return {name: one.groups for name, one in found.items()}


class OfflineLoader(Loader):
    """With a `cache`, its batches have the reference's log-probs."""

    learner: PolicyLearner

    def __init__(
        self, learner: PolicyLearner, schedule: Schedule, rows: Rows, cache: Cache | None
    ) -> None:
        self.learner, self.schedule, self._rows, self._cache = learner, schedule, rows, cache
        self._reference: dict[tuple[str, int], Tensor] = {}
        self._mismatched_reference: dict[tuple[str, int], float] = {}

    def prepare(self, step: int) -> None:
        self._pool = pool = self._rows.pool()
        self.advantage_stats = pool.advantages
        self.schedule.plan(pool.per_epoch, share=pool.share)
        if self._cache:
            drawn = {row for at in range(step, self._steps.stop) for row in self._drawn(at)[0]}
            self._score_reference("train", sorted(drawn), self._cache)
            if self._rows.validates_with_reference:
                # Split by split, so that the reference sees the batches that `measure` uses.
                self._score_reference("val", self._rows.held_out("val"), self._cache)
                self._score_reference("test", self._rows.held_out("test"), self._cache)
        if self._steps:  # Otherwise the first round is about to need it.
            self.learner.reference.release()

    def update(self, step: int) -> Update:
        metrics, samples = Metrics(), list[Output]()
        while step >= self._steps.stop:  # More than once, if a resumed run has lost its rounds.
            with self._rows.next_round() as sampled:
                self.prepare(step)
            metrics, samples = sampled
        rows, drawn = self._drawn(step)
        update = self._update("train", rows, drawn)
        metrics |= self._rows.metrics(rows, drawn)
        return replace(update, metrics={**metrics, **update.metrics}, samples=samples)

    def measure(self, split: HeldOut, loss: LossFunction) -> Measured:
        if not (rows := self._rows.held_out(split)):
            return Measured()
        update = self._update(split, rows, len(rows))
        batch = self.learner.held_out_batch(update).without_noise(update.idle)
        return self._rows.measure(split, batch, loss)

    def after_new_best(self, step: int, score: float) -> None:
        if self._rows.refresh(step, score, is_last=step == self._steps.stop):
            self._reference.clear()
            self.prepare(step)

    def state(self) -> dict[str, Any]:
        return self._rows.state()

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._rows.load_state(state)

    @property
    def _steps(self) -> range:
        return self._rows.steps(self.schedule.total_steps)

    def _drawn(self, step: int) -> tuple[list[int], int]:
        """A step's rows that can have a gradient, and how many were drawn."""
        pool, schedule = self._pool.rows, self.schedule
        if isinstance(pool, WeightedDraws):
            rows = pool.batch(schedule.budget.batch_size, schedule.seed, step)
        else:
            rows = [pool[place] for place in schedule.rows(len(pool), step - self._steps.start)]
        return [row for row in rows if row not in self._pool.without_gradient], len(rows)

    def _score_reference(self, split: str, rows: Sequence[int], cache: Cache) -> None:
        if not (rows := [row for row in rows if (split, row) not in self._reference]):
            return
        reference, groups = self.learner.reference, [self._rows.group(split, row) for row in rows]
        by_answer = iter(reference.cached_logprobs(groups, cache))
        for row, group in zip(rows, groups, strict=True):
            self._reference[split, row] = torch.cat([next(by_answer) for _ in group.completions])
        if others := self._rows.mismatched(split, rows):
            for row, logprobs in zip(rows, reference.cached_logprobs(others, cache), strict=True):
                self._mismatched_reference[split, row] = logprobs.sum().item()

    @torch.no_grad()
    def _update(self, split: str, rows: Sequence[int], drawn: int) -> Update:
        items = [
            replace(
                self._rows.experience(split, row),
                reference_logprobs=self._reference.get((split, row), UNKNOWN),
            )
            for row in rows
        ]
        update = Update(items, drawn, idle=["reference"] if self._is_idle(items) else [])
        if not (others := self._rows.mismatched(split, rows)):
            return update
        # For the whole update at once, so that micro-batches cannot change it.
        now = torch.cat(self.learner.policy.logprobs(others)).sum().item()
        kl = (now - sum(self._mismatched_reference[split, row] for row in rows)) / len(rows)
        return replace(update, metrics={"mismatched_kl": kl}, mismatched_kl=kl)

    def _is_idle(self, items: Sequence[Experience]) -> bool:
        """Whether any gap to the reference is only rounding, with no advantage to outweigh it."""
        if not (self.is_unmoved and items) or any(one.advantages.any() for one in items):
            return False
        if len(items[0].advantages):
            return equals_reference(self.learner, items)
        # Comparisons and labels always have a gradient, so a --reference is not worth measuring.
        return self.learner.reference.step is not None
