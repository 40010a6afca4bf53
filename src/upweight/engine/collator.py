"""From rows of ids to a model's arguments. Models that see images have their own kinds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Finite, so that no KL term is NaN, and within float16's range.
BANNED_LOGIT = -1e4


class Collator:
    banned: Sequence[int] = ()
    """Tokens that the model reads, but must never write."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def trunk(self) -> Any:
        """The layers of a causal model that read the sequence."""
        return self.model.base_model

    @property
    def identity(self) -> str | None:
        """Whatever shapes the model's input, besides the ids and the model's own weights."""
        return None

    def padded(self, rows: Sequence[Sequence[int]], left: bool = False) -> dict[str, Any]:
        """For the whole model, or its encoder."""
        ids, mask = pad(rows, self.model.device, left)
        return {"input_ids": ids, "attention_mask": mask.long()}

    def packed(self, ids: Tensor) -> dict[str, Tensor]:
        """For the trunk."""
        return {"input_ids": ids}

    def allowed(self, logits: Tensor) -> Tensor:
        if not self.banned:
            return logits
        return logits.index_fill(-1, torch.tensor(self.banned, device=logits.device), BANNED_LOGIT)


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, left: bool = False
) -> tuple[Tensor, Tensor]:
    """Ids and their boolean mask. The mask comes from lengths, so the filler id is arbitrary."""
    width = max(map(len, rows))
    filled = [
        [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))
        for row in rows
    ]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(filled, device=device), (mask.flip(1) if left else mask).to(device)
