"""The fast engine for causal models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Ids
from upweight.engine.batching import distinct_tokens
from upweight.engine.collator import Collator, pad
from upweight.engine.head import LMHead
from upweight.engine.kernels.attention import PACKED, PackedAttention, attention_as
from upweight.engine.kernels.transfer import upload
from upweight.engine.packing import PackedRow
from upweight.engine.prefix_cache import PrefixCache, Segment
from upweight.engine.tree import Tokens, as_tokens, inputs_of
from upweight.engine.trunks import shared_segments
from upweight.losses.routing import load_balancing_loss


class CausalEngine:
    """Runs a causal model on packed rows, so that no padding and no prefix is computed twice."""

    def __init__(self, collator: Collator, dtype: torch.dtype, router_loss: bool = False) -> None:
        """With `router_loss`, passes with gradients also give the load-balancing loss."""
        self.collator = collator
        self.dtype = dtype
        self._router_loss = router_loss

    def cost(self, groups: Sequence[Group]) -> int:
        return distinct_tokens(groups)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        places, (hidden, *router_logits) = self._outputs(inputs_of(groups))
        starts = [len(group.prompt) - 1 for group in groups for _ in group.completions]
        predicting = [own[start:] for own, start in zip(places, starts, strict=True)]
        [indices] = upload([torch.from_numpy(np.concatenate(predicting))], hidden.device)
        router_loss = None
        if router_logits:
            of_token = np.repeat(range(len(places)), list(map(len, predicting))).tolist()
            router_loss = self._load_balancing(router_logits, places)[of_token]
        # A state that predicts many tokens adds up their gradients in fp32.
        hidden = hidden.float()[indices].to(hidden.dtype)
        return CompletionStates(hidden, LMHead.of(self.collator, self.dtype), router_loss)

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        places, (hidden, *_) = self._outputs(list(map(as_tokens, prompts)))
        return [hidden[own] for own in upload([*map(torch.from_numpy, places)], hidden.device)]

    def last_states(self, texts: Sequence[Ids]) -> Tensor:
        places, (hidden, *_) = self._outputs(list(map(as_tokens, texts)))
        [ends] = upload([torch.tensor([int(own[-1]) for own in places])], hidden.device)
        return hidden[ends]

    def prompt_row(
        self, prompts: Sequence[Tokens], prefixes: PrefixCache | None, last: Segment | None
    ) -> PackedRow:
        # A cached prompt must not borrow from a trunk, which it would outlast.
        past = prefixes.segments if prefixes else shared_segments(self, prompts, self._trunk)
        device = self.collator.model.device
        return PackedRow(prompts, device, [*past, last] if last else past, computes_ends=True)

    def prefill(self, row: PackedRow, copies: Sequence[int]) -> Tensor:
        """Runs the prompts, and returns each one's last hidden state, repeated `copies` times."""
        hidden, *_ = self._forward(row)
        ends = np.repeat([places[-1] for places in row.places], copies)
        return hidden[row.own(ends.tolist())]

    def _outputs(self, sequences: Sequence[Tokens]) -> tuple[list[np.ndarray], Sequence[Tensor]]:
        """Each sequence's places, and the model's outputs by place."""
        past = shared_segments(self, sequences, self._trunk)
        row = PackedRow(sequences, self.collator.model.device, past)
        return row.places, row.by_place(self._forward(row) if row.size else ())

    def _trunk(self, opening: Tokens, past: Sequence[Segment]) -> Segment:
        row = PackedRow([opening], self.collator.model.device, past)
        row.keep()
        return row.segment(self._forward(row))

    def _forward(self, row: PackedRow) -> list[Tensor]:
        """For the row's own tokens: the last hidden states, and any router logits."""
        inputs: dict[str, Any] = self.collator.packed(row.ids)
        if routes := self._router_loss and torch.is_grad_enabled():
            inputs["output_router_logits"] = True
        output = self.run(inputs, row.positions, row)
        return [output.last_hidden_state[0], *(output.router_logits if routes else ())]

    def _load_balancing(self, logits: Sequence[Tensor], places: Sequence[np.ndarray]) -> Tensor:
        """The loss of each sequence, from each layer's router logits."""
        padded, mask = pad([own.tolist() for own in places], logits[0].device)
        top_k = self.collator.backbone.config.num_experts_per_tok
        return load_balancing_loss([layer[padded.flatten()] for layer in logits], mask, top_k)

    def run(self, inputs: Mapping[str, Any], positions: Tensor, attention: PackedAttention) -> Any:
        """The backbone's output for a packed row."""
        backbone = self.collator.backbone
        with attention_as(PACKED, backbone.config):
            return backbone(
                **inputs, position_ids=positions, use_cache=False, packed_attention=attention
            )
