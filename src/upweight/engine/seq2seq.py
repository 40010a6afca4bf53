"""The fast engine for encoder-decoder models: the encoder runs once a prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import AnswerStates, Ids
from upweight.engine.feed import Feed
from upweight.engine.head import Head
from upweight.engine.plain import decoder_inputs, decoder_start, encoder_states
from upweight.engine.sampler import Sampler


class Seq2SeqEngine:
    def __init__(self, feed: Feed, dtype: torch.dtype) -> None:
        self.feed = feed
        self._model = feed.model
        self._dtype = dtype

    def cost(self, groups: Sequence[Group]) -> int:
        answers = [len(answer) for group in groups for answer in group.completions]
        longest_prompt = max(len(group.prompt) for group in groups)
        return len(groups) * longest_prompt + len(answers) * max(answers, default=0)

    def answer_states(self, groups: Sequence[Group]) -> AnswerStates:
        encoded, prompt_mask = self._encode([group.prompt for group in groups])
        owners = [index for index, group in enumerate(groups) for _ in group.completions]
        ids, mask = decoder_inputs(self._model, groups)
        output = self._model.get_decoder()(
            input_ids=ids,
            encoder_hidden_states=encoded[owners],
            encoder_attention_mask=prompt_mask[owners],
            use_cache=False,
        )
        return AnswerStates(output.last_hidden_state[mask], Head.of(self.feed, self._dtype))

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        return encoder_states(self.feed, prompts)

    def decode(self, sampler: Sampler) -> None:
        head = Head.of(self.feed, self._dtype)
        encoded, mask = self._encode(sampler.prompts)
        tokens = torch.full((len(encoded),), decoder_start(self._model), device=encoded.device)
        # The first step is the same for all of a prompt's samples, so rows fan out after it.
        rows = torch.arange(len(encoded), device=encoded.device)
        rows = rows.repeat_interleave(sampler.decoding.samples)
        cache = None
        while True:
            output = self._model.get_decoder()(
                input_ids=tokens[:, None],
                encoder_hidden_states=encoded,
                encoder_attention_mask=mask,
                cache=cache,
                use_cache=True,
            )
            hidden = output.last_hidden_state[rows, 0]
            tokens, going_on = sampler.step(head(hidden), hidden)
            if not sampler.live:
                return
            if cache is None or len(going_on) < len(rows):
                kept = rows[going_on]
                output.cache.batch_select_indices(kept)
                tokens, encoded, mask = tokens[going_on], encoded[kept], mask[kept]
                rows = torch.arange(len(kept), device=kept.device)
            cache = output.cache

    def _encode(self, prompts: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        inputs = self.feed.padded(prompts)
        return self._model.get_encoder()(**inputs)[0], inputs["attention_mask"].bool()
