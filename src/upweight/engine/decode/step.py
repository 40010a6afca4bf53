"""One decoding step, as a function of tensors that stay on the device.

It reads no value and branches on none, so it can be captured as a graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from upweight.engine.causal import CausalEngine
from upweight.engine.collator import Collator
from upweight.engine.decode.attention import StepAttention
from upweight.engine.decode.cache import PagedCache
from upweight.engine.head import LMHead
from upweight.engine.sampler import Sampler


class DecodeStep:
    """Runs the model on each slot's latest token, and draws the next. All is done in place."""

    def __init__(self, engine: CausalEngine, sampler: Sampler, cache: PagedCache) -> None:
        self._engine, self._sampler, self.cache = engine, sampler, cache
        self._head = LMHead.of(engine.collator, engine.dtype)
        self.state = sampler.empty(len(cache.cuts), len(self._head.weight))

    def __call__(self, active: Tensor | None = None) -> None:
        """With `active`, only those slots go through the model."""
        going, positions = self.state.going, self.cache.cuts[:, 3] + self.state.counts
        attention = StepAttention(self.cache, positions, going, active)
        positions = positions * going  # A finished row idles at 0, which every model has.
        rows = self.state if active is None else self.state[active]
        # The base class's method: a vision collator would sync with the host to look for images.
        inputs = Collator.packed(self._engine.collator, rows.tokens[None])
        # Without a mask, GPT-2 reads the ids to warn of padding. The attention ignores it.
        inputs["attention_mask"] = torch.ones_like(rows.tokens[None])
        own = positions if active is None else positions[active]
        hidden = self._engine.run(inputs, own[None], attention).last_hidden_state[0]
        self._sampler.draw(rows, self._head(hidden), hidden)
        if active is not None:
            self.state[active] = rows

    def start(self, slots: Sequence[int], rows: Sequence[int], hidden: Tensor) -> None:
        """Put rows of the sampler into these slots, and draw their first tokens."""
        state = self._sampler.begin(rows, len(self._head.weight))
        self._sampler.draw(state, self._head(hidden), hidden)
        self.state[torch.tensor(slots, device=hidden.device)] = state

    def keep(self, groups: Sequence[int]) -> None:
        """Drop all other groups of slots. This changes shapes, and so calls for a new graph."""
        self.state = self.state[self.cache.keep(groups)]
