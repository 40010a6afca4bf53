"""Finding an end-of-turn token that a base model was never trained on.

Such a token's row of the LM head is still as it was initialized, or has drifted along with every
other unused row. No hidden state can then single it out, so LoRA alone never learns to stop.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_CLOSE = 0.1
"""As a share of the typical row's distance from the mean. SmolLM2-135M's <|im_end|> is 0.02 from
another row, and 0.2 in the instruction-tuned model. End-of-text tokens are at 0.7 or more."""
_CHUNK_ROWS = 4096


@torch.no_grad()
def untrained_tokens(model: Any, ids: Iterable[int]) -> list[int]:
    """Those of `ids` whose row of the head is close to zero, to the mean, or to another row."""
    weight = model.get_output_embeddings().weight
    if weight.is_meta or not weight.is_floating_point():
        return []

    def distances(row: Tensor) -> Tensor:
        return torch.cat([(rows.float() - row).norm(dim=1) for rows in weight.split(_CHUNK_ROWS)])

    sums = torch.stack([rows.float().sum(0) for rows in weight.split(_CHUNK_ROWS)])
    from_mean = distances(sums.sum(0) / len(weight))

    def gap(token: int) -> Tensor:
        row = weight[token].float()
        nearest_other = distances(row).kthvalue(2).values
        return torch.stack([row.norm(), from_mean[token], nearest_other]).min()

    # A tied head has the embedding's padding row, which is exactly zero by design.
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)
    candidates = (token for token in sorted(ids) if token != padding or weight[token].any())
    return [token for token in candidates if gap(token) < _CLOSE * from_mean.median()]
