"""Pairs or rankings, batch by batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from upweight.data.splits import HeldOut, Splits
from upweight.losses.records import LossFunction
from upweight.runtime.cache import Cache
from upweight.sources.comparisons.accuracy import accuracy
from upweight.sources.comparisons.rankings import distinct
from upweight.sources.comparisons.source import Pairs
from upweight.sources.source import Selection
from upweight.training.experience import UNKNOWN, Experience
from upweight.training.learner import PolicyLearner, tokenized
from upweight.training.loader import HeldOutMetrics, Loader, Update, mean_loss
from upweight.training.rounding import answer_errors, start_terms
from upweight.training.schedule import Schedule


class ComparisonLoader(Loader):
    """Shuffled passes over the comparisons. With a `cache`, they have the reference's log-probs."""

    learner: PolicyLearner

    def __init__(
        self,
        source: Pairs,
        learner: PolicyLearner,
        schedule: Schedule,
        splits: Splits,
        cache: Cache | None,
    ) -> None:
        self._source, self.learner, self.schedule, self._cache = source, learner, schedule, cache
        self._examples = splits.by_name
        self._groups = {
            k: tokenized(learner.policy.codec, part, k == "train")
            for k, part in self._examples.items()
        }
        self._comparisons = {split: self._distinct(split) for split in self._examples}
        self._reference: dict[tuple[str, Selection], Tensor] = {}
        schedule.plan(len(self._comparisons["train"]))

    def prepare(self, step: int) -> None:
        if not self._cache:
            return
        drawn = {
            one: None for at in range(step, self.schedule.total_steps) for one in self._drawn(at)
        }
        # Apart, so that the reference sees held-out pairs in the batches that `measure` uses.
        for split, wanted in (self._comparisons | {"train": list(drawn)}).items():
            groups = [self._groups[split][example].select(*places) for example, places in wanted]
            rows = iter(self.learner.reference.cached_logprobs(groups, self._cache))
            for one in wanted:
                self._reference[split, one] = torch.cat([next(rows) for _ in one.places])
        self.learner.reference.release()

    def update(self, step: int) -> Update:
        return self._update("train", self._drawn(step))

    def measure(self, split: HeldOut, loss: LossFunction) -> HeldOutMetrics:
        if not (comparisons := self._comparisons[split]):
            return HeldOutMetrics()
        update = self._update(split, comparisons)
        batch = self.learner.held_out_batch(update).without_noise(update.idle)
        scores = batch.sum(batch.log_ratios if self._cache else batch.logprobs)
        errors = answer_errors(batch.lengths, self.learner.hardware.dtype)
        if self._source.per_token:
            scores, errors = scores / batch.lengths, errors / batch.lengths
        measured = accuracy(self._examples[split], comparisons, comparisons, scores, errors)
        measured.metrics["preference_loss"] = mean_loss(loss, batch, len(comparisons))
        return measured

    def _distinct(self, split: str) -> list[Selection]:
        groups, found = self._groups[split], self._source.comparisons(self._examples[split])
        return distinct(found, lambda e, p: groups[e].completions[p], announce=split == "train")

    def _drawn(self, step: int) -> list[Selection]:
        train = self._comparisons["train"]
        return [train[row] for row in self.schedule.rows(len(train), step)]

    def _update(self, split: str, comparisons: Sequence[Selection]) -> Update:
        items = [self._experience(split, one) for one in comparisons]
        return Update(items, len(items), idle=start_terms(self.learner, self.is_unmoved))

    def _experience(self, split: str, comparison: Selection) -> Experience:
        example, places = self._examples[split][comparison.example], comparison.places
        rewards = [example.completions[place].reward for place in places]
        return Experience(
            self._groups[split][comparison.example].select(*places),
            reference_logprobs=self._reference.get((split, comparison), UNKNOWN),
            # A ranking without scores counts as evenly spaced.
            rewards=torch.linspace(1, 0, len(places))
            if None in rewards
            else torch.tensor(rewards).float(),
            labels=torch.arange(len(places)) == self._source.labelled_rank(example, places),
        )
