"""Reading a teacher's or a reference's distribution in the policy's terms."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from upweight.losses.kl import exact_kl

_SHARE_LEFT = 1e-4
"""The share of its probability that a foreign end token keeps, so that the KL stays finite."""


@dataclass(frozen=True)
class Alignment:
    """Models with one tokenizer can still differ in their spare rows and their end tokens."""

    tokens: int | None = None
    """The number of real tokens, if either LM head has spare rows after them."""
    ends: tuple[int, ...] = ()
    """If the models end their answers differently, all the tokens that end the policy's."""
    foreign_ends: tuple[int, ...] = ()
    """Those that end only the other model's."""

    def with_shared_end(self, log_softmax: Tensor) -> Tensor:
        """Gives each of `ends`, in place, the other model's probability of ending in any way."""
        if self.ends:
            ending = [log_softmax[:, token] for token in self.ends]
            ending += [log_softmax[:, t] + math.log1p(-_SHARE_LEFT) for t in self.foreign_ends]
            total = torch.stack(ending).logsumexp(0)
            for token in self.ends:
                log_softmax[:, token] = total
            for token in self.foreign_ends:
                log_softmax[:, token] += math.log(_SHARE_LEFT)
        return log_softmax

    def kl(self, policy: Tensor, other: Tensor) -> Tensor:
        """Between two log-softmaxes, over the tokens alone, with all ends as one outcome."""
        if self.tokens:
            policy, other = (one[:, : self.tokens].log_softmax(-1) for one in (policy, other))
        if self.ends:
            ends = torch.tensor(self.ends, device=policy.device)
            total = policy[:, ends].logsumexp(-1)
            policy = policy.index_fill(1, ends, -torch.inf)
            policy[:, self.ends[0]] = total
        return exact_kl(policy, self.with_shared_end(other))
