"""The fast engine for encoder-decoder models."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Ids
from upweight.engine.collator import Collator
from upweight.engine.head import LMHead
from upweight.engine.joined import prepacked_linears
from upweight.engine.kernels.attention import AttentionParams, additive_mask, attend, attention_as
from upweight.engine.plain import decoder_inputs, decoder_start, encoder_states
from upweight.engine.sampler import Sampler

SHARED = "upweight_seq2seq"


class Seq2SeqEngine:
    """Encodes each prompt once, and lets all its completions attend to that one copy."""

    def __init__(self, collator: Collator, dtype: torch.dtype) -> None:
        self.collator = collator
        self._model = collator.model
        self._dtype = dtype

    def cost(self, groups: Sequence[Group]) -> int:
        lengths = [len(completion) for group in groups for completion in group.completions]
        longest_prompt = max(len(group.prompt) for group in groups)
        return len(groups) * longest_prompt + len(lengths) * max(lengths, default=0)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        encoded, prompt_mask = self._encode([group.prompt for group in groups])
        ids, mask = decoder_inputs(self._model, groups)
        prompt_of_row = ids.new_tensor([i for i, g in enumerate(groups) for _ in g.completions])
        hidden = self._decoder(ids, encoded, prompt_mask, prompt_of_row, use_cache=False)[0]
        return CompletionStates(hidden[mask], LMHead.of(self.collator, self._dtype))

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        return encoder_states(self.collator, prompts)

    def decode(self, sampler: Sampler) -> None:
        head = LMHead.of(self.collator, self._dtype)
        encoded, mask = self._encode(sampler.prompts)
        prompt_of_row = torch.arange(len(encoded), device=encoded.device)
        tokens = torch.full_like(prompt_of_row, decoder_start(self._model))
        step = partial(self._decoder, encoded=encoded, prompt_mask=mask, use_cache=True)
        output = step(tokens[:, None], prompt_of_row=prompt_of_row)
        # The first step is the same for all of a prompt's samples, so rows fan out after it.
        rows = prompt_of_row.repeat_interleave(sampler.params.samples)
        with prepacked_linears(self._model.get_decoder(), self._dtype, len(rows)):
            while True:
                hidden, cache = output.last_hidden_state[rows, 0], output.cache
                tokens, unfinished = sampler.step(head(hidden), hidden)
                if not sampler.active:
                    return
                kept = rows[unfinished]
                if not torch.equal(kept, torch.arange(len(prompt_of_row)).to(rows)):
                    cache.self_attention_cache.batch_select_indices(kept)
                prompt_of_row, rows = prompt_of_row[kept], torch.arange(len(kept)).to(rows)
                output = step(tokens[unfinished, None], prompt_of_row=prompt_of_row, cache=cache)

    def _encode(self, prompts: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        encoder, inputs = self._model.get_encoder(), self.collator.padded(prompts)
        with attention_as(SHARED, encoder.config):
            return encoder(**inputs)[0], inputs["attention_mask"].bool()

    def _decoder(
        self, ids: Tensor, encoded: Tensor, prompt_mask: Tensor, prompt_of_row: Tensor, **kw: Any
    ) -> Any:
        decoder = self._model.get_decoder()
        shared = SharedCrossAttention(prompt_of_row, prompt_mask, self._dtype)
        with attention_as(SHARED, decoder.config):
            return decoder(ids, encoder_hidden_states=encoded, cross_attention=shared, **kw)


class SharedCrossAttention:
    """Cross-attention in which several decoder rows, which must be adjacent, read one prompt."""

    def __init__(self, prompt_of_row: Tensor, prompt_mask: Tensor, dtype: torch.dtype) -> None:
        self._prompt_of_row = prompt_of_row
        indices = torch.arange(len(prompt_of_row), device=prompt_of_row.device)
        self._slots = indices - torch.searchsorted(prompt_of_row, prompt_of_row)
        self._max_rows = 1 if prompt_of_row.is_meta else int(self._slots.max()) + 1
        self._mask = additive_mask(prompt_mask, dtype)[:, None, None]

    def __call__(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Queries are [rows, heads, tokens, size], and keys [prompts, heads, tokens, size]."""
        _, heads, tokens, size = query.shape
        grid = query.new_zeros(len(key), heads, self._max_rows, tokens, size)
        grid[self._prompt_of_row, :, self._slots] = query
        output = attend(layer, grid.flatten(2, 3), key, value, self._mask)
        return output.view(grid.shape)[self._prompt_of_row, :, self._slots]


def _shared_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    position_bias: Tensor | None = None,
    cross_attention: SharedCrossAttention | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = AttentionParams(module.layer_idx, scaling, None, None)
    if cross_attention and not module.is_causal:
        output = cross_attention(layer, query, key, value)
    else:
        biases = [bias for bias in (attention_mask, position_bias) if bias is not None]
        mask = sum(biases[1:], biases[0]) if biases else query.new_zeros(1, key.shape[2])
        output = attend(layer, query, key, value, mask)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(SHARED, _shared_attention)
AttentionMaskInterface.register(SHARED, eager_mask)
