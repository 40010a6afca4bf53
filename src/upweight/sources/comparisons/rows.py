"""Pairs, rankings and labelled answers, as the offline loader's rows."""

from collections.abc import Callable, Mapping, Sequence

import torch

from upweight.data.records import Example, Group
from upweight.data.splits import HeldOut, Splits
from upweight.evaluation.measures import Measured
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.models.policy import Policy
from upweight.sources.comparisons.accuracy import accuracy
from upweight.sources.comparisons.rankings import distinct, rankings_of
from upweight.sources.offline import SelectedRows
from upweight.sources.source import Selection
from upweight.training.experience import Experience
from upweight.training.loader import mean_loss
from upweight.training.rounding import answer_errors


class _AccuracyRows(SelectedRows):
    """Rows that are measured by how often the model orders held-out answers as the data does."""

    def __init__(self, policy: Policy, splits: Splits, per_token: bool = False) -> None:
        super().__init__(policy.codec, splits)
        self._dtype, self._per_token = policy.hardware.dtype, per_token

    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        scores = batch.sum(batch.logprobs if batch.reference_logprobs is None else batch.log_ratios)
        errors, scored = answer_errors(batch.lengths, self._dtype), self._selections[split]
        if self._per_token:
            scores, errors = scores / batch.lengths, errors / batch.lengths
        measured = accuracy(self._examples[split], self._rankings(split), scored, scores, errors)
        measured.metrics["preference_loss"] = mean_loss(loss, batch, len(scored))
        return measured

    def _rankings(self, split: str) -> Sequence[Selection]:
        """The comparisons that held-out accuracy is measured on."""
        return self._selections[split]


class ComparedRows(_AccuracyRows):
    """A row is a pair or a ranking, best first."""

    def __init__(
        self,
        policy: Policy,
        splits: Splits,
        per_token: bool,
        comparisons: Callable[[Sequence[Example]], list[Selection]],
        labelled_rank: Callable[[Example, Sequence[int]], int],
    ) -> None:
        super().__init__(policy, splits, per_token)
        self._labelled_rank = labelled_rank

        def kept(split: str) -> list[Selection]:
            groups, found = self._groups[split], comparisons(self._examples[split])
            return distinct(found, lambda e, p: groups[e].completions[p], split == "train")

        self._selections = {split: kept(split) for split in self._examples}

    def experience(self, split: str, row: int) -> Experience:
        index, places = self._selections[split][row]
        example = self._examples[split][index]
        scores = [example.completions[place].reward for place in places]
        # A ranking without scores counts as evenly spaced.
        rewards = torch.linspace(1, 0, len(places)) if None in scores else torch.tensor(scores)
        labels = torch.arange(len(places)) == self._labelled_rank(example, places)
        return Experience(self.group(split, row), rewards=rewards.float(), labels=labels)


class LabelledRows(_AccuracyRows):
    """A row is one answer, which is desirable or not."""

    def __init__(
        self, policy: Policy, splits: Splits, labels: Mapping[str, Mapping[Selection, bool]]
    ) -> None:
        super().__init__(policy, splits)
        self._labels, self._selections = labels, {split: [*one] for split, one in labels.items()}

    def experience(self, split: str, row: int) -> Experience:
        label = self._labels[split][self._selections[split][row]]
        return Experience(self.group(split, row), labels=torch.tensor([label]))

    def mismatched(self, split: str, rows: Sequence[int]) -> list[Group]:
        """Each prompt with the answer half the data away, since its own is moved on purpose."""
        count = len(self._selections[split])
        answers = (self.group(split, (row + count // 2) % count) for row in rows)
        prompts = (self.group(split, row).prompt for row in rows)
        return [one._replace(prompt=prompt) for one, prompt in zip(answers, prompts, strict=True)]

    def _rankings(self, split: str) -> Sequence[Selection]:
        return rankings_of(self._examples[split])
