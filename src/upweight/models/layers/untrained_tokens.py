"""Finding the tokens that a base model was never trained on, such as an end of turn or <think>.

Such a token's row of the LM head is still as it was initialized, or has drifted along with every
other unused row. No hidden state can then single it out, so LoRA alone never learns to write it.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

_CLOSE = 0.1
"""As a share of the typical row's distance from the mean. SmolLM2-135M's <|im_end|> is 0.02 from
another row, and 0.2 in the instruction-tuned model. End-of-text tokens are at 0.7 or more."""
_CHUNK_ROWS = 4096
_HASHES, _HASH_BITS = 3, 16


@torch.no_grad()
def untrained_tokens(model: Any, likely: Sequence[int], others: Collection[int] = ()) -> list[int]:
    """The tokens whose row of the head is close to zero, to the mean, or to another row.

    Each of `likely` is compared with every row. That would take too long for the many `others`,
    which are screened first. They follow in the result.
    """
    weight = model.get_output_embeddings().weight
    if weight.is_meta or not weight.is_floating_point():
        return []

    def by_row(compute: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(rows.float()) for rows in weight.split(_CHUNK_ROWS)])

    mean = by_row(lambda rows: rows.sum(0, keepdim=True)).sum(0) / len(weight)
    from_mean = by_row(lambda rows: (rows - mean).norm(dim=1))
    limit, norms = _CLOSE * from_mean.median(), by_row(lambda rows: rows.norm(dim=1))
    is_untrained = torch.minimum(from_mean, norms) < limit
    compared = list(likely)
    if others:
        shape, generator = (len(mean), _HASHES * _HASH_BITS), torch.Generator().manual_seed(0)
        projection = (torch.randn(shape, generator=generator) / shape[1] ** 0.5).to(mean)
        sketches = by_row(lambda rows: (rows - mean) @ projection)
        compared += _close_pairs(sketches.cpu(), 1.5 * limit.item()).intersection(others)
    own = weight[compared].float() - mean
    near = by_row(lambda rows: (torch.cdist(rows - mean, own) < limit).sum(0, keepdim=True))
    is_untrained[compared] |= near.sum(0) > 1  # Each is near itself.
    # A tied head has the embedding's padding row, which is exactly zero by design.
    embedding = getattr(
        model.get_input_embeddings(), "original_module", model.get_input_embeddings()
    )
    if (padding := getattr(embedding, "padding_idx", None)) is not None:
        is_untrained[padding : padding + 1] &= norms[padding : padding + 1] > 0
    found = set(is_untrained.nonzero()[:, 0].tolist())
    return [token for token in dict.fromkeys([*likely, *sorted(others)]) if token in found]


def _close_pairs(rows: Tensor, limit: float) -> set[int]:
    """Rows within `limit` of another, by locality-sensitive hashing. It may miss a lone pair."""
    found = set()
    for part in rows.double().split(_HASH_BITS, dim=1):
        code = (part > 0).double() @ 2.0 ** torch.arange(_HASH_BITS, dtype=torch.double)
        order = (code + part[:, 0].sigmoid()).argsort()
        is_close = rows[order].diff(dim=0).norm(dim=1) < limit
        found |= {*order[1:][is_close].tolist(), *order[:-1][is_close].tolist()}
    return found
