"""Sampling completions from a model, in batches that fit in memory."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from upweight.data.records import Group
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.base import Engine, Ids
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import engine_for
from upweight.engine.decode.cache import Layout
from upweight.engine.decode.scheduler import Scheduler, Static
from upweight.engine.hardware import Hardware
from upweight.engine.plain import PlainEngine, beam_search
from upweight.engine.prefix_cache import PrefixCache
from upweight.engine.sampler import Rollout, Sampler, SamplingParams
from upweight.engine.seq2seq import Seq2SeqEngine
from upweight.engine.tree import as_tokens
from upweight.models.decoding_budget import DecodingBudget, is_paged
from upweight.models.passes import gathered_once, in_batches
from upweight.runtime import processes

_CHARACTER_BYTES = 4
_GARBLED = "\N{REPLACEMENT CHARACTER}"


class Decoder:
    """Samples by beam search, from the paged cache, or by a padded engine's own loop."""

    def __init__(
        self,
        model: Any,
        codec: TextCodec,
        engine: Engine,
        hardware: Hardware,
        static: Static | None,
    ) -> None:
        self._model, self._engine, self._hardware = model, engine, hardware
        self.codec, self.static = codec, static
        self.budget = DecodingBudget(engine, hardware)

    @cached_property
    def spare_ids(self) -> Tensor | None:
        """The rows of the head that belong to no token. Many models round their vocabulary up."""
        tokenizer = self.codec.tokenizer
        rows = self._model.config.get_text_config(decoder=True).vocab_size
        if rows <= len(tokenizer) or getattr(tokenizer, "separate_vocabs", False):
            return None
        spare = set(range(rows)).difference(tokenizer.get_vocab().values(), self.codec.stop_ids)
        return torch.tensor(sorted(spare), device=self._hardware.device) if spare else None

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Ids],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
        value_head: Callable[[Tensor], Tensor] | None = None,
        advance: Callable[[int], None] = lambda _: None,
        prefixes: PrefixCache | None = None,
    ) -> list[list[Rollout]]:
        """`params.samples` completions for each prompt. A prompt's key seeds its draws."""
        size, has_ended = params.samples, partial(self.has_ended, params.stop)

        ended = count(1)

        def on_end() -> None:
            # After running out of memory, some rows end twice.
            if (rows := next(ended)) % size == 0 and rows <= size * len(prompts):
                advance(processes.count())

        def decode(batch: list[int]) -> list[list[Rollout]]:
            chosen, own_keys = [prompts[i] for i in batch], [keys[i] for i in batch]
            rows = self._decode(chosen, own_keys, params, has_ended, prefixes, value_head, on_end)
            return [rows[start : start + size] for start in range(0, len(rows), size)]

        def shrink() -> bool:
            has_freed = prefixes is not None and prefixes.drop()
            return has_freed or self.budget.halve(is_paged(self._engine, prompts, params))

        with gathered_once(self._model, self._hardware):
            return in_batches(
                self._hardware,
                range(len(prompts)),
                lambda index: Group(prompts[index], ()),
                decode,
                plan=lambda own: self.batches([prompts[index] for index in own], params),
                shrink=shrink,
                sampled_tokens=size * params.max_tokens,
            )

    @torch.no_grad()
    def stream(
        self,
        prompt: Ids,
        key: Sequence[int],
        params: SamplingParams,
        watch: Callable[[Ids], None],
        prefixes: PrefixCache | None = None,
    ) -> Rollout:
        """One completion, without beams. `watch` gets its ids so far, as they are sampled."""

        def has_ended(ids: Ids, new: int = 1) -> bool:
            watch(ids)
            return self.has_ended(params.stop, ids, new)

        return self._decode([prompt], [key], params, has_ended, prefixes)[0]

    def batches(self, prompts: Sequence[Ids], params: SamplingParams) -> list[list[int]]:
        """The indices of the prompts that are decoded together."""
        return self.budget.batches(prompts, params, bool(self.static))

    def prefix_cache(self) -> PrefixCache:
        """For several calls of `sample`, between which the weights must not change."""
        return PrefixCache(self.budget.prefix_tokens())

    def text(self, ids: Ids, stop: Sequence[str]) -> str:
        """A completion's text, up to its first stop string."""
        text = self.codec.decode(ids)
        return text[: min((text.find(s) for s in stop if s in text), default=len(text))]

    def has_ended(self, stop: Sequence[str], ids: Ids, new: int = 1) -> bool:
        """Whether a completion ends with a stop token, or its `new` tokens make a stop string."""
        if ids[-1] in self.codec.stop_ids:
            return True
        return bool(stop) and has_stop_string(self.codec.decode, stop, ids, new)

    def _decode(
        self,
        prompts: Sequence[Ids],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
        has_ended: Callable[..., bool],
        prefixes: PrefixCache | None,
        value_head: Callable[[Tensor], Tensor] | None = None,
        on_end: Callable[[], None] = lambda: None,
    ) -> list[Rollout]:
        engine = engine_for(self._engine, prompts)
        sampler = Sampler(
            prompts,
            keys,
            params,
            has_ended,
            is_causal=not self.codec.encoder_decoder,
            device=self._model.device,
            # `generate` shows no hidden states, so there the critic makes a pass of its own.
            value_head=None if isinstance(engine, PlainEngine) else value_head,
            prefixes=prefixes,
            spare_ids=self.spare_ids,
            stop_ids=sorted(self.codec.stop_ids),
            on_end=on_end,
        )
        # A graph must not point into autocast's cache.
        with self._hardware.autocast(
            cached=not (self.static and is_paged(engine, prompts, params))
        ):
            if params.beams > 1:
                return beam_search(engine.collator, sampler)
            if isinstance(engine, CausalEngine):
                tokens = list(map(as_tokens, prompts))
                layout = Layout.of(tokens, params.samples)
                limits = self.budget.limits(
                    layout.opening, max(layout.rests), params, bool(self.static)
                )
                Scheduler(engine, sampler, tokens, layout, limits, self.static).decode()
            else:
                assert isinstance(engine, PlainEngine | Seq2SeqEngine)
                engine.decode(sampler)
        return sampler.rollouts


def has_stop_string(decode: Callable[[Ids], str], stop: Sequence[str], ids: Ids, new: int) -> bool:
    """Whether the last `new` tokens complete one. Mostly only the end of the text is decoded."""
    longest = max(len(string.encode(errors="replace")) for string in stop)
    ending = _ending(decode, ids, len(ids) - new, longest + _CHARACTER_BYTES)
    found = [string for string in stop if string in ending]
    # The first token of an ending can decode differently alone, so confirm on the whole text.
    return any(string in decode(ids) for string in found)


def _ending(decode: Callable[[Ids], str], ids: Ids, place: int, characters: int) -> str:
    """The text from at least so many characters before the token at `place`."""
    count = characters
    while count < place and len(decode(ids[place - count : place])) < characters:
        count *= 2  # Some tokens have no text.
    start = max(place - count, 0)
    # From within a character, sentencepiece would garble all the byte tokens that follow it.
    for first in range(start, max(start - _CHARACTER_BYTES, -1), -1):
        if not (text := decode(ids[first:])).startswith(_GARBLED):
            break
    return text
