"""The auxiliary loss that keeps a mixture of experts from favouring a few of them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def load_balancing_loss(router_logits: Sequence[Tensor], mask: Tensor, top_k: int) -> Tensor:
    """experts * sum(share of tokens routed to an expert * its mean probability), for each row.

    This is transformers' loss on a batch of one. Pooled over a batch, as it is there, it would
    depend on which rows share a micro-batch. `mask` is [rows, tokens], and each layer's logits
    have a row of experts for each of its entries.
    """
    weights = (mask / mask.sum(1, keepdim=True) / len(router_logits))[..., None]
    routed = probability = torch.zeros((), device=mask.device)
    for logits in router_logits:
        probabilities = logits.float().softmax(-1).view(*mask.shape, -1).where(mask[..., None], 0)
        chosen = probabilities.topk(top_k).indices
        routed = routed + (torch.zeros_like(probabilities).scatter(2, chosen, 1) * weights).sum(1)
        probability = probability + (probabilities * weights).sum(1)
    return routed.shape[1] * (routed * probability).sum(1)
