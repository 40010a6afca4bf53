"""Rated answers as the offline loader's rows."""

from collections.abc import Mapping, Sequence

import torch

from upweight.data.splits import HeldOut, Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.evaluation.measures import Measured
from upweight.losses.batch import Batch
from upweight.losses.records import LossFunction
from upweight.sources.offline import SelectedRows
from upweight.sources.source import Selection
from upweight.training.experience import Experience
from upweight.training.loader import mean_loss


class RatedRows(SelectedRows):
    """A row is one answer with its label. `items` are by split."""

    def __init__(
        self, codec: TextCodec, splits: Splits, items: Mapping[str, Sequence[Selection]]
    ) -> None:
        super().__init__(codec, splits)
        self._selections = items

    def experience(self, split: str, row: int) -> Experience:
        example, [place] = self._selections[split][row]
        is_good = self._examples[split][example].completions[place].is_good
        return Experience(self.group(split, row), labels=torch.tensor([is_good]))

    def measure(self, split: HeldOut, batch: Batch, loss: LossFunction) -> Measured:
        return Measured({"loss": mean_loss(loss, batch, len(batch.mask))})
