"""The fast engine for encoder-decoder models: the encoder runs once a prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import AnswerStates, Ids
from upweight.engine.collator import Collator
from upweight.engine.decode.cross_attention import SHARED, Readers
from upweight.engine.decode.held import holding
from upweight.engine.decode.sampler import Sampler
from upweight.engine.head import Head
from upweight.engine.kernels.attention import attention_as
from upweight.engine.plain import decoder_inputs, decoder_start, encoder_states


class Seq2SeqEngine:
    def __init__(self, collator: Collator, dtype: torch.dtype) -> None:
        self.collator = collator
        self._model = collator.model
        self._dtype = dtype

    def cost(self, groups: Sequence[Group]) -> int:
        answers = [len(answer) for group in groups for answer in group.completions]
        longest_prompt = max(len(group.prompt) for group in groups)
        return len(groups) * longest_prompt + len(answers) * max(answers, default=0)

    def answer_states(self, groups: Sequence[Group]) -> AnswerStates:
        encoded, prompt_mask = self._encode([group.prompt for group in groups])
        owners = [index for index, group in enumerate(groups) for _ in group.completions]
        ids, mask = decoder_inputs(self._model, groups)
        readers = Readers(torch.tensor(owners, device=ids.device), prompt_mask, self._dtype)
        hidden = self._decoder(ids, encoded, readers, use_cache=False).last_hidden_state
        return AnswerStates(hidden[mask], Head.of(self.collator, self._dtype))

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        return encoder_states(self.collator, prompts)

    def decode(self, sampler: Sampler) -> None:
        head = Head.of(self.collator, self._dtype)
        encoded, mask = self._encode(sampler.prompts)
        owners = torch.arange(len(encoded), device=encoded.device)
        tokens = torch.full_like(owners, decoder_start(self._model))
        output = self._decoder(tokens[:, None], encoded, Readers(owners, mask, self._dtype))
        # The first step is the same for all of a prompt's samples, so rows fan out after it.
        rows = owners.repeat_interleave(sampler.decoding.samples)
        with holding(self._model.get_decoder(), self._dtype, len(rows)):
            while True:
                hidden, cache = output.last_hidden_state[rows, 0], output.cache
                tokens, going_on = sampler.step(head(hidden), hidden)
                if not sampler.live:
                    return
                if not torch.equal(kept := rows[going_on], torch.arange(len(owners)).to(rows)):
                    cache.self_attention_cache.batch_select_indices(kept)
                owners, rows = owners[kept], torch.arange(len(kept)).to(rows)
                readers = Readers(owners, mask, self._dtype)
                output = self._decoder(tokens[going_on, None], encoded, readers, cache=cache)

    def _encode(self, prompts: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        encoder, inputs = self._model.get_encoder(), self.collator.padded(prompts)
        with attention_as(SHARED, encoder.config):
            return encoder(**inputs)[0], inputs["attention_mask"].bool()

    def _decoder(
        self, ids: Tensor, encoded: Tensor, readers: Readers, use_cache: bool = True, **options: Any
    ) -> Any:
        decoder = self._model.get_decoder()
        with attention_as(SHARED, decoder.config):
            return decoder(
                ids, encoder_hidden_states=encoded, readers=readers, use_cache=use_cache, **options
            )
