"""The fast engine for encoder-decoder models."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Ids
from upweight.engine.collator import Collator
from upweight.engine.cross_attention import SHARED, SharedCrossAttention
from upweight.engine.head import LMHead
from upweight.engine.kernels.attention import attention_as
from upweight.engine.plain import decoder_inputs, decoder_start, encoder_states
from upweight.engine.prepacked import prepacked_linears
from upweight.engine.sampler import Sampler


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
