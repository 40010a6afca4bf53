"""How many rows are decoded at once."""

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from upweight.engine.base import Engine, Ids
from upweight.engine.hardware import Hardware, free_bytes
from upweight.engine.joined import joined_bytes
from upweight.engine.multimodal import engine_for
from upweight.engine.plain import PlainEngine, breaks_with_left_padding
from upweight.engine.rope_scaling import switch_length
from upweight.engine.sampler import SamplingParams
from upweight.engine.static.decoder import StaticLimits
from upweight.engine.static.folded import folded_bytes

# Decoding keeps only keys and values, so far more tokens fit than in a training pass.
_TOKENS_FACTOR = 8
_MAX_ROWS = 256

_SHARE_OF_FREE_MEMORY = 0.8
_SHARE_FOR_WEIGHTS = 0.4
_SHARE_FOR_PREFIXES = 0.4
_PREFIX_BYTES = 2**30
"""Where free memory is not known."""
_LOGIT_BYTES = 6 * 4
"""For each token of the vocabulary: the fp32 tensors of a draw, in a graph and outside it."""
_SORTED_LOGIT_BYTES = 3 * _LOGIT_BYTES
_PREFILL_WIDTHS = 24
"""What a layer holds for a prompt's token while it runs, in hidden states."""
_MAX_ROWS_BY_MEMORY = 1024
"""Beyond this a step is bound by arithmetic, so more rows would only take memory."""
_WAITING_FACTOR = 8
"""A call of the static decoder takes this many times its slots, so that few stand empty."""
_MAX_HALVINGS = 10

log = logging.getLogger(__name__)


class DecodingBudget:
    """Sizes decoding batches by a GPU's free memory, and elsewhere by the training micro-batch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._model = engine.collator.model
        self._halvings = 0

    def batches(
        self, prompts: Sequence[Ids], params: SamplingParams, hardware: Hardware, static: bool
    ) -> list[list[int]]:
        """The prompts' indices, longest first."""
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        unpadded = not static and breaks_with_left_padding(self._model)
        is_padded = isinstance(engine_for(self._engine, prompts), PlainEngine)
        switch = switch_length(self._model.config.get_text_config(decoder=True)) or 0

        def kind(index: int) -> int | None:
            # Phi recomputes its cache when a batch passes the switch, so rows must pass together.
            length = len(prompts[index])
            return length if unpadded or length <= switch < length + params.max_tokens else None

        batches = []
        while order:
            longest = len(prompts[order[0]])
            if static:
                slots = self.static_limits(longest, params, hardware).slots
                size = max(1, _WAITING_FACTOR * slots // params.samples)
            else:
                size = max(1, self._prompts_at_once(longest, params, hardware, is_padded))
            _, alike = next(groupby(order[:size], kind))
            batches.append(list(alike))
            del order[: len(batches[-1])]
        return batches

    def static_limits(
        self, longest: int, params: SamplingParams, hardware: Hardware
    ) -> StaticLimits:
        tokens, prefill = longest + params.max_tokens, hardware.micro_batch_tokens
        backbone = self._engine.collator.backbone
        copies = joined_bytes(backbone, hardware.dtype) + folded_bytes(backbone)
        free = self._free_bytes(hardware)
        if free is None:
            slots = min(_TOKENS_FACTOR * prefill // tokens, _MAX_ROWS) >> self._halvings
            return StaticLimits(max(1, slots), prefill, min(copies, 2**30) >> self._halvings)
        copies = min(copies, int(_SHARE_FOR_WEIGHTS * free))
        free -= copies + max(prefill, longest) * self._prefill_bytes(hardware)
        slots = free // (
            tokens * cache_bytes(self._model, hardware.dtype) + self._draw_bytes(params)
        )
        most = _MAX_ROWS_BY_MEMORY >> self._halvings
        return StaticLimits(max(1, min(slots, most)), prefill, copies)

    def prefix_tokens(self, hardware: Hardware) -> int:
        """How many tokens' keys and values may be kept from one turn to the next."""
        free = self._free_bytes(hardware)
        room = _PREFIX_BYTES if free is None else int(_SHARE_FOR_PREFIXES * free)
        return room // cache_bytes(self._model, hardware.dtype)

    def halve(self, hardware: Hardware, static: bool) -> bool:
        """After memory ran out. False if only a smaller micro-batch can help."""
        is_own = static or self._free_bytes(hardware) is not None
        if not is_own or self._halvings == _MAX_HALVINGS:
            return False
        self._halvings += 1
        log.warning("Out of memory. Going on with half as many answers at once.")
        return True

    def _prompts_at_once(
        self, longest: int, params: SamplingParams, hardware: Hardware, is_padded: bool
    ) -> int:
        rows = params.samples * params.beams
        shares_prompt = params.beams == 1 and not is_padded
        prompt_tokens = longest * (1 if shares_prompt else rows)
        tokens = prompt_tokens + rows * params.max_tokens
        free = self._free_bytes(hardware)
        if free is None:
            return min(_TOKENS_FACTOR * hardware.micro_batch_tokens // tokens, _MAX_ROWS // rows)
        size = tokens * cache_bytes(self._model, hardware.dtype) + rows * self._draw_bytes(params)
        size += prompt_tokens * self._prefill_bytes(hardware)
        return min(free // size, (_MAX_ROWS_BY_MEMORY >> self._halvings) // rows)

    def _free_bytes(self, hardware: Hardware) -> int | None:
        """None off CUDA, and in a sharded run, which could not retry a batch that is too large."""
        free = None if hardware.sharded else free_bytes(self._model.device)
        return None if free is None else int(_SHARE_OF_FREE_MEMORY * free) >> self._halvings

    def _prefill_bytes(self, hardware: Hardware) -> int:
        return _PREFILL_WIDTHS * _width(self._model) * hardware.dtype.itemsize

    def _draw_bytes(self, params: SamplingParams) -> int:
        sorts = params.top_p is not None and params.top_k is None
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        return vocabulary * (_SORTED_LOGIT_BYTES if sorts else _LOGIT_BYTES)


def cache_bytes(model: Any, dtype: torch.dtype) -> int:
    """A token's keys and values, in all the decoder's layers."""
    config = model.config.get_text_config(decoder=True)
    if config.is_heterogeneous:  # Gemma 4's layers differ in their heads.
        width = sum(_key_width(layer, model) for layer in config.per_layer_config)
    else:
        width = getattr(config, "num_hidden_layers", 1) * _key_width(config, model)
    return 2 * width * dtype.itemsize


def _key_width(config: Any, model: Any) -> int:
    width, heads = _width(model), getattr(config, "num_key_value_heads", None)
    if not isinstance(heads, int):
        return width
    return heads * (getattr(config, "head_dim", None) or width // config.num_attention_heads)


def _width(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[1]
