"""The indices of a micro-batch's trained tokens, computed on the host to avoid a device sync."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.kernels.transfer import upload


class TokenLayout:
    """The tokens of the loss masks, and their places in [completions, tokens]."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        completions = [ids for group in groups for ids in group.completions]
        ids = np.array([token for ids in completions for token in ids], dtype=np.int64)
        lengths, trained = np.array(list(map(len, completions))), _loss_mask(groups)
        mask = np.zeros((len(lengths), lengths.max()), dtype=bool)
        mask[np.arange(mask.shape[1]) < lengths[:, None]] = trained
        arrays = ids[trained], np.flatnonzero(mask), mask
        self.targets, self._places, self.mask = upload([*map(torch.from_numpy, arrays)], device)

    def by_completion(self, trained: Tensor) -> Tensor:
        """A value for each trained token, as [completions, tokens] with zeros elsewhere."""
        flat = trained.new_zeros(self.mask.numel()).index_copy(0, self._places, trained)
        return flat.view(self.mask.shape)


def trained_places(groups: Sequence[Group], device: torch.device) -> Tensor | None:
    """Which of an engine's completion states predict a trained token. None if all do."""
    mask = _loss_mask([sequence for group in groups for sequence in group.sequences()])
    return None if mask.all() else upload([torch.from_numpy(np.flatnonzero(mask))], device)[0]


def _loss_mask(groups: Sequence[Group]) -> np.ndarray:
    return np.array([one for group in groups for one in group.loss_mask], dtype=bool)
