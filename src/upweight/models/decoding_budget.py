"""How many rows are decoded at once."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch

from upweight.engine.base import Engine, Ids
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import engine_for
from upweight.engine.decode.cache import Layout
from upweight.engine.decode.scheduler import Limits
from upweight.engine.hardware import Hardware, free_bytes
from upweight.engine.joined import fixed_bytes
from upweight.engine.plain import PlainEngine, breaks_with_left_padding
from upweight.engine.rope_scaling import switch_length
from upweight.engine.sampler import SamplingParams
from upweight.engine.tree import as_tokens

# Decoding keeps only keys and values, so far more tokens fit than in a training pass.
_TOKENS_FACTOR = 8
_PAGED_TOKENS_FACTOR = 16
"""Its prompts are read a micro-batch at a time, and its pages grow only as answers do."""
_MAX_ROWS = 256

_SHARE_OF_FREE_MEMORY = 0.8
_SHARE_FOR_WEIGHTS = 0.4
_SHARE_FOR_PREFIXES = 0.4
_PREFIX_BYTES = 2**30
"""The size of the prefix cache where free memory is not known."""
_LOGIT_BYTES = 6 * 4
"""What sampling a row takes for each token of the vocabulary: six fp32 tensors."""
_SORTED_LOGIT_BYTES = 3 * _LOGIT_BYTES
_SCORE_BYTES = 18
"""What a step's attention takes for each key, query head and row."""
_PREFILL_WIDTHS = 24
"""A running layer's activations for one prompt token, in multiples of the hidden width."""
_MAX_ROWS_BY_MEMORY = 1024
"""Beyond this a step is bound by arithmetic, so more rows would only take memory."""
_WAITING_FACTOR = 4
"""A call of the paged decoder takes this many times its slots, so that few stand empty."""
_MAX_HALVINGS = 10

log = logging.getLogger(__name__)


class Load(NamedTuple):
    """What is in memory at once."""

    rows: int
    cached_tokens: int
    prefill_tokens: int


class DecodingBudget:
    """Sizes decoding batches by a GPU's free memory, and elsewhere by the training micro-batch."""

    def __init__(self, engine: Engine, hardware: Hardware) -> None:
        self._engine, self._hardware = engine, hardware
        self._model = engine.collator.model
        self._halvings = 0

    def batches(
        self, prompts: Sequence[Ids], params: SamplingParams, static: bool
    ) -> list[list[int]]:
        """The prompts' indices in batches, longest first."""
        paged = bool(prompts) and is_paged(self._engine, prompts, params)
        layout = Layout.of([*map(as_tokens, prompts)], params.samples) if paged else None
        lengths = layout.rests if layout else list(map(len, prompts))
        order = sorted(range(len(prompts)), key=lambda index: -lengths[index])
        unpadded = not paged and breaks_with_left_padding(self._model)
        copies = _prompt_copies(self._engine, prompts, params)
        switch = switch_length(self._model.config.get_text_config(decoder=True)) or 0

        def kind(index: int) -> int | None:
            # Phi recomputes its cache when a batch passes the switch, so rows must pass together.
            length = len(prompts[index])
            return length if unpadded or length <= switch < length + params.max_tokens else None

        batches = []
        while order:
            longest = lengths[order[0]]
            if layout:
                slots = self.limits(layout.opening, longest, params, static).slots
                size = _WAITING_FACTOR * slots // params.samples
            else:
                size = self._prompts_at_once(longest, params, copies)
            _, alike = next(groupby(order[: max(1, size)], kind))
            batches.append(list(alike))
            del order[: len(batches[-1])]
        return batches

    def limits(self, opening: int, longest: int, params: SamplingParams, static: bool) -> Limits:
        """For prompts that have at most `longest` tokens after an `opening` that they share."""
        samples, prefill = params.samples, self._hardware.micro_batch_tokens
        copies = static * fixed_bytes(self._engine.collator.backbone, self._hardware.dtype)
        heads = self._model.config.get_text_config(decoder=True).num_attention_heads
        if (free := self._free_bytes()) is None:
            row = params.max_tokens + opening * heads * _SCORE_BYTES // self._cache_bytes
            prompts = self._by_micro_batch(longest + samples * row, samples, paged=True)
            slots = max(1, prompts) * samples >> self._halvings
            return Limits(max(1, slots), prefill, min(copies, 2**30) >> self._halvings)
        copies = min(copies, int(_SHARE_FOR_WEIGHTS * free))
        free -= copies + max(prefill, opening + longest) * self._prefill_bytes
        free -= (2 * opening + longest) * self._cache_bytes  # The last prompt is kept for the next.
        row = params.max_tokens * self._cache_bytes + self._draw_bytes(params)
        row += (opening + longest + params.max_tokens) * heads * _SCORE_BYTES
        page = longest * self._cache_bytes
        slots = max(0, free) // (page + samples * row) * samples or (free - page) // row
        return Limits(max(1, min(slots, _MAX_ROWS_BY_MEMORY >> self._halvings)), prefill, copies)

    def load(self, prompts: Sequence[Ids], params: SamplingParams, static: bool) -> Load:
        """What one batch takes at its peak."""
        rows, lengths = params.samples * params.beams, list(map(len, prompts))
        if not is_paged(self._engine, prompts, params):
            is_seq2seq = self._model.config.is_encoder_decoder
            copies = rows if is_seq2seq else _prompt_copies(self._engine, prompts, params)
            tokens = copies * max(lengths) + rows * params.max_tokens
            return Load(len(prompts) * rows, len(prompts) * tokens, sum(lengths))
        layout = Layout.of([*map(as_tokens, prompts)], rows)
        limits = self.limits(layout.opening, max(layout.rests), params, static)
        slots = min(limits.slots, len(prompts) * rows)
        tokens = max(1, slots // rows) * max(layout.rests) + slots * params.max_tokens
        prefill = min(sum(lengths), max(limits.prefill_tokens, *lengths))
        return Load(slots, layout.opening + tokens, prefill)

    def prefix_tokens(self) -> int:
        """How many tokens' keys and values may be kept from one turn to the next."""
        free = self._free_bytes()
        room = _PREFIX_BYTES if free is None else int(_SHARE_FOR_PREFIXES * free)
        return room // self._cache_bytes

    def halve(self, paged: bool) -> bool:
        """Halves the batches after running out of memory. False if the micro-batch sizes them."""
        is_own = paged or self._free_bytes() is not None
        if not is_own or self._halvings == _MAX_HALVINGS:
            return False
        self._halvings += 1
        log.warning("Out of memory. Going on with half as many answers at once.")
        return True

    def _prompts_at_once(self, longest: int, params: SamplingParams, copies: int) -> int:
        rows, prompt_tokens = params.samples * params.beams, longest * copies
        tokens = prompt_tokens + rows * params.max_tokens
        free = self._free_bytes()
        if free is None:
            return self._by_micro_batch(tokens, rows)
        size = tokens * self._cache_bytes + rows * self._draw_bytes(params)
        size += prompt_tokens * self._prefill_bytes
        return min(free // size, (_MAX_ROWS_BY_MEMORY >> self._halvings) // rows)

    def _by_micro_batch(self, tokens: int, rows: int, paged: bool = False) -> int:
        """How many prompts fit, if each takes so many `tokens` of cache and so many `rows`."""
        is_roomy = paged and not self._hardware.sharded  # which could not retry
        room = (
            _PAGED_TOKENS_FACTOR if is_roomy else _TOKENS_FACTOR
        ) * self._hardware.micro_batch_tokens
        return min(room // tokens, _MAX_ROWS // rows)

    def _free_bytes(self) -> int | None:
        """None off CUDA, and in a sharded run, which could not retry a batch that is too large."""
        free = None if self._hardware.sharded else free_bytes(self._model.device)
        return None if free is None else int(_SHARE_OF_FREE_MEMORY * free) >> self._halvings

    @cached_property
    def _cache_bytes(self) -> int:
        return cache_bytes(self._model, self._hardware.dtype)

    @cached_property
    def _prefill_bytes(self) -> int:
        return _PREFILL_WIDTHS * hidden_width(self._model) * self._hardware.dtype.itemsize

    def _draw_bytes(self, params: SamplingParams) -> int:
        sorts = params.top_p is not None and params.top_k is None
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        return vocabulary * (_SORTED_LOGIT_BYTES if sorts else _LOGIT_BYTES)


def is_paged(engine: Engine, prompts: Sequence[Ids], params: SamplingParams) -> bool:
    return params.beams == 1 and isinstance(engine_for(engine, prompts), CausalEngine)


def _prompt_copies(engine: Engine, prompts: Sequence[Ids], params: SamplingParams) -> int:
    """Copies of a prompt in the KV cache: one, or in a padded batch one a sample and beam."""
    is_padded = params.beams > 1 or isinstance(engine_for(engine, prompts), PlainEngine)
    return params.samples * params.beams if is_padded else 1


def cache_bytes(model: Any, dtype: torch.dtype) -> int:
    """A token's keys and values, in all the decoder's layers."""
    config = model.config.get_text_config(decoder=True)
    if config.is_heterogeneous:  # Gemma 4's layers differ in their heads.
        width = sum(_key_width(layer, model) for layer in config.per_layer_config)
    else:
        width = getattr(config, "num_hidden_layers", 1) * _key_width(config, model)
    return 2 * width * dtype.itemsize


def _key_width(config: Any, model: Any) -> int:
    width, heads = hidden_width(model), getattr(config, "num_key_value_heads", None)
    if not isinstance(heads, int):
        return width
    return heads * (getattr(config, "head_dim", None) or width // config.num_attention_heads)


def hidden_width(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[1]
