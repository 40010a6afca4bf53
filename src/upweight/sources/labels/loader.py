"""Labelled answers, batch by batch, with an estimate of the policy's KL."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.data.splits import HeldOut, Splits
from upweight.losses.records import LossFunction
from upweight.runtime.cache import Cache
from upweight.sources.comparisons.accuracy import accuracy
from upweight.sources.comparisons.rankings import rankings_of
from upweight.sources.labels.source import labels_of
from upweight.training.experience import Experience
from upweight.training.learner import PolicyLearner, tokenized
from upweight.training.loader import HeldOutMetrics, Loader, Update, mean_loss
from upweight.training.rounding import answer_errors, start_terms
from upweight.training.schedule import Schedule

log = logging.getLogger(__name__)


class LabelLoader(Loader):
    """Shuffled passes over the answers.

    The KL is estimated on each prompt with another prompt's answer, since training moves its own
    answer on purpose. That is done for a whole update at once, so micro-batches cannot change it.
    """

    learner: PolicyLearner

    def __init__(
        self,
        learner: PolicyLearner,
        schedule: Schedule,
        splits: Splits,
        cache: Cache,
        threshold: float | None,
    ) -> None:
        self.learner, self.schedule, self._cache = learner, schedule, cache
        self._examples = splits.by_name
        self._groups = {
            k: tokenized(learner.policy.codec, part, k == "train")
            for k, part in self._examples.items()
        }
        labelled = {split: labels_of(splits, split, threshold) for split in self._examples}
        self._rows = {split: list(labels.items()) for split, (labels, _) in labelled.items()}
        self._reference: dict[tuple[str, int], tuple[Tensor, float]] = {}
        """A row's log-probs, and the sum of its mismatched answer's."""
        count, good = len(self._rows["train"]), sum(label for _, label in self._rows["train"])
        log.info(f"{good:,} of {count:,} answers {labelled['train'][1]}, and count as desirable.")
        if unscored := sum(len(example.completions) for example in splits.train) - count:
            log.warning("Left out %d answers that have no reward.", unscored)
        schedule.plan(count)

    def prepare(self, step: int) -> None:
        reference, steps = self.learner.reference, range(step, self.schedule.total_steps)
        drawn = sorted({row for step in steps for row in self._drawn(step)})
        for split, labelled in self._rows.items():
            rows = drawn if split == "train" else range(len(labelled))
            own = reference.cached_logprobs([self._group(split, row) for row in rows], self._cache)
            others = reference.cached_logprobs(self._mismatched(split, rows), self._cache)
            for row, logprobs, other in zip(rows, own, others, strict=True):
                self._reference[split, row] = logprobs, other.sum().item()
        reference.release()

    def update(self, step: int) -> Update:
        return self._update("train", self._drawn(step))

    def measure(self, split: HeldOut, loss: LossFunction) -> HeldOutMetrics:
        if not (labelled := self._rows[split]):
            return HeldOutMetrics()
        update = self._update(split, range(len(labelled)))
        batch = self.learner.held_out_batch(update).without_noise(update.idle)
        examples, scored = self._examples[split], [one for one, _ in labelled]
        scores = batch.sum(batch.log_ratios)
        errors = answer_errors(batch.lengths, self.learner.hardware.dtype)
        measured = accuracy(examples, rankings_of(examples), scored, scores, errors)
        measured.metrics["preference_loss"] = mean_loss(loss, batch, len(labelled))
        return measured

    def _drawn(self, step: int) -> list[int]:
        return self.schedule.rows(len(self._rows["train"]), step)

    @torch.no_grad()
    def _update(self, split: str, rows: Sequence[int]) -> Update:
        own, others = zip(*(self._reference[split, row] for row in rows), strict=True)
        now = torch.cat(self.learner.policy.logprobs(self._mismatched(split, rows))).sum().item()
        kl = (now - sum(others)) / len(rows)
        items = [
            Experience(
                self._group(split, row),
                reference_logprobs=logprobs,
                labels=torch.tensor([self._rows[split][row][1]]),
            )
            for row, logprobs in zip(rows, own, strict=True)
        ]
        idle = start_terms(self.learner, self.is_unmoved)
        return Update(items, len(rows), {"mismatched_kl": kl}, mismatched_kl=kl, idle=idle)

    def _group(self, split: str, row: int) -> Group:
        (example, places), _ = self._rows[split][row]
        return self._groups[split][example].select(*places)

    def _mismatched(self, split: str, rows: Sequence[int]) -> list[Group]:
        """Each row's prompt with the answer that stands half the data away."""
        count = len(self._rows[split])
        return [
            self._group(split, (row + count // 2) % count)._replace(
                prompt=self._group(split, row).prompt
            )
            for row in rows
        ]
