"""One decoding step, as a function of tensors that stay on the device and keep their shapes.

It reads no value and branches on none, so it can be captured as a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

import torch
from torch import Tensor

from upweight.engine.head import LMHead
from upweight.engine.kernels.attention import PackedAttention
from upweight.engine.sampler import Sampler, SamplingParams, choose
from upweight.engine.static.static_cache import StaticCache, StepAttention

STEPS_PER_SYNC = 16
"""The steps that run on the device before the host reads their tokens."""

Backbone = Callable[[Tensor, Tensor, PackedAttention], Tensor]
"""From a packed row's ids, positions and attention to its last hidden states."""


@dataclass(frozen=True)
class SlotState:
    """All that a step knows of its rows besides the cache. Each tensor has a row for each slot."""

    hidden: Tensor
    """The state that predicts the next token."""
    prompt_lengths: Tensor
    counts: Tensor
    """Tokens in the cache after the prompt."""
    going: Tensor
    """False once a row has drawn a stop token or its last token, and in an empty slot."""
    uniforms: Tensor  # [slots, max_tokens]
    seen: Tensor
    """[slots, vocabulary] for the repetition penalty. Without one it has no columns."""
    records: Tensor
    """[slots, steps, 4]: the latest steps' token, log-prob, entropy and value, oldest first."""

    @classmethod
    def empty(cls, slots: int, head: LMHead, params: SamplingParams) -> Self:
        vocabulary, width = head.weight.shape
        zeros = partial(torch.zeros, slots, device=head.weight.device)
        return cls(
            hidden=zeros(width, dtype=torch.float32),
            prompt_lengths=zeros(dtype=torch.long),
            counts=zeros(dtype=torch.long),
            going=zeros(dtype=torch.bool),
            uniforms=zeros(params.max_tokens, dtype=torch.float32),
            seen=zeros(vocabulary * (params.repetition_penalty != 1), dtype=torch.bool),
            records=zeros(STEPS_PER_SYNC, 4, dtype=torch.float32),  # Exact for ids up to 2**24.
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def start(self, slot_of: Mapping[int, int], sampler: Sampler, hidden: Tensor) -> None:
        """Begin some of the sampler's rows, each in its slot."""
        device, prompts = self.hidden.device, [row // sampler.params.samples for row in slot_of]
        on_host = [[*slot_of.values()], [len(sampler.prompts[prompt]) for prompt in prompts]]
        index, lengths = torch.tensor(on_host, device=device)
        self.hidden[index] = hidden.float()
        self.prompt_lengths[index] = lengths
        self.counts.index_fill_(0, index, 0)
        self.going.index_fill_(0, index, True)
        self.uniforms[index] = torch.from_numpy(sampler.uniforms[list(slot_of)]).to(device)
        if (seen := sampler.seen(prompts, [()] * len(index), self.seen[: len(index)])) is not None:
            self.seen[index] = seen


class DecodeStep:
    """Draws a token in every slot, records it, and runs the model on it. All is done in place."""

    def __init__(self, backbone: Backbone, head: LMHead, sampler: Sampler, slots: int) -> None:
        self._backbone, self._head, self._params = backbone, head, sampler.params
        self._value_head, self._spare_ids = sampler.value_head, sampler.spare_ids
        self.state = SlotState.empty(slots, head, sampler.params)
        self.cache = StaticCache(slots, max(map(len, sampler.prompts)) + sampler.params.max_tokens)
        is_stop = torch.isin(torch.arange(len(head.weight)), torch.tensor(sampler.stop_ids))
        self._is_stop = is_stop.to(head.weight.device)

    def __call__(self) -> None:
        state = self.state
        tokens = self._draw()
        state.going.logical_and_(
            ~self._is_stop[tokens] & (state.counts < self._params.max_tokens - 1)
        )
        index = state.prompt_lengths + state.counts
        state.counts.add_(state.going)
        # A finished row idles at position 0, which every model has, and reads a single key.
        positions = index * state.going
        attention = StepAttention(self.cache, index, positions)
        state.hidden.copy_(self._backbone(tokens[None], positions[None], attention))

    def keep(self, slots: Sequence[int]) -> None:
        """Drop all other slots. Only this changes shapes, and so calls for a new graph."""
        index = torch.tensor(slots, device=self._is_stop.device)
        self.state = SlotState(*(tensor[index] for tensor in self.state.tensors))
        self.cache.keep(index)

    def _draw(self) -> Tensor:
        state = self.state
        uniforms = state.uniforms.gather(1, state.counts[:, None])
        seen = state.seen if state.seen.numel() else None
        tokens, logprobs, entropies = choose(
            self._head(state.hidden), self._params, uniforms, seen, self._spare_ids
        )
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        values = self._value_head(state.hidden) if self._value_head else torch.zeros_like(logprobs)
        record = torch.stack([tokens.float(), logprobs, entropies, values.float()], dim=1)
        state.records.copy_(torch.cat([state.records[:, 1:], record[:, None]], dim=1))
        return tokens
