"""Rated answers as the offline loader's rows."""

from collections.abc import Mapping, Sequence

import torch

from upweight.data.records import Group
from upweight.data.splits import HeldOut, Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.evaluation.measures import Measured
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.sources.offline import Pool, Rows, tokenized
from upweight.sources.source import Selection
from upweight.training.experience import Experience
from upweight.training.loader import mean_loss


class RatedRows(Rows):
    """A row is one answer with its label. `items` are by split."""

    def __init__(
        self, codec: TextCodec, splits: Splits, items: Mapping[str, Sequence[Selection]]
    ) -> None:
        self._examples, self._items = splits.by_name, items
        self._groups = tokenized(codec, self._examples)

    def pool(self) -> Pool:
        return Pool(range(count := len(self._items["train"])), count)

    def held_out(self, split: HeldOut) -> range:
        return range(len(self._items[split]))

    def group(self, split: str, row: int) -> Group:
        example, places = self._items[split][row]
        return self._groups[split][example].select(*places)

    def experience(self, split: str, row: int) -> Experience:
        example, [place] = self._items[split][row]
        is_good = self._examples[split][example].completions[place].is_good
        return Experience(self.group(split, row), labels=torch.tensor([is_good]))

    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        return Measured({"loss": mean_loss(loss, batch, len(batch.mask))})
