"""The fast engine for causal models."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Ids
from upweight.engine.collator import Collator, pad
from upweight.engine.head import LMHead
from upweight.engine.joined import prepacked_linears
from upweight.engine.kernels.attention import PACKED, PackedAttention, attention_as
from upweight.engine.packing import PackedRow
from upweight.engine.prefix_cache import PromptRow
from upweight.engine.sampler import Sampler
from upweight.engine.shared_cache import SharedCache
from upweight.losses.routing import load_balancing_loss


class CausalEngine:
    """Runs a causal model on packed rows, so that no padding and no prompt is computed twice."""

    def __init__(self, collator: Collator, dtype: torch.dtype, router_loss: bool = False) -> None:
        """With `router_loss`, passes with gradients also give the load-balancing loss."""
        self.collator = collator
        self._dtype = dtype
        self._router_loss = router_loss

    def cost(self, groups: Sequence[Group]) -> int:
        return sum(len(group.prompt) + sum(map(len, group.completions)) for group in groups)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        row = PackedRow(groups, self.collator.model.device)
        if self._router_loss and torch.is_grad_enabled():
            hidden, router_loss = self._with_router_loss(row)
        else:
            hidden, router_loss = self._forward(row.ids, row.positions, row), None
        head = LMHead.of(self.collator, self._dtype)
        return CompletionStates(hidden[row.logit_indices], head, router_loss)

    def _with_router_loss(self, row: PackedRow) -> tuple[Tensor, Tensor]:
        """The hidden states, and at each completion token its sequence's load-balancing loss."""
        inputs = {**self.collator.packed(row.ids), "output_router_logits": True}
        output = self.run(inputs, row.positions, row)
        places, mask = pad([[*prompt, *own] for prompt, own in row.sequences], row.ids.device)
        by_sequence = [logits[places.flatten()] for logits in output.router_logits]
        top_k = self.collator.backbone.config.num_experts_per_tok
        losses = load_balancing_loss(by_sequence, mask, top_k)
        of_token = [n for n, (_, own) in enumerate(row.sequences) for _ in range(len(own) + 1)]
        return output.last_hidden_state[0], losses[of_token]

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        row = PromptRow(prompts, self.collator.model.device, None)
        return list(self._forward(row.ids, row.positions, row).split(list(map(len, prompts))))

    def decode(self, sampler: Sampler) -> None:
        lengths = list(map(len, sampler.prompts))
        samples = sampler.params.samples
        head = LMHead.of(self.collator, self._dtype)
        row = PromptRow(sampler.prompts, self.collator.model.device, sampler.prefixes)
        cache = SharedCache(row, lengths, samples, sampler.params.max_tokens - 1)
        hidden = self.prefill(row, cache.prefill, [samples] * len(lengths))
        with prepacked_linears(self.collator.backbone, self._dtype, len(hidden)):
            while True:
                tokens, unfinished = sampler.step(head(hidden), hidden)
                if not sampler.active:
                    return
                hidden = self._forward(
                    tokens[unfinished][None], cache.advance(unfinished)[None], cache
                )

    def prefill(self, row: PromptRow, attention: PackedAttention, copies: Sequence[int]) -> Tensor:
        """Runs the prompts, and returns each one's last hidden state, repeated `copies` times."""
        with row.resumed(attention) as (ids, positions, attention):
            hidden = self._forward(ids, positions, attention)
        ends = zip(accumulate(row.counts), copies, strict=True)
        return hidden[[end - 1 for end, count in ends for _ in range(count)]]

    def _forward(self, ids: Tensor, positions: Tensor, attention: PackedAttention) -> Tensor:
        return self.run(self.collator.packed(ids), positions, attention).last_hidden_state[0]

    def run(self, inputs: Mapping[str, Any], positions: Tensor, attention: PackedAttention) -> Any:
        """The backbone's output for a packed row."""
        backbone = self.collator.backbone
        with attention_as(PACKED, backbone.config):
            return backbone(
                **inputs, position_ids=positions, use_cache=False, packed_attention=attention
            )
