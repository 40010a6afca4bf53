"""Which engine serves a model."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import CompletionStates, Engine, Ids
from upweight.engine.causal import CausalEngine
from upweight.engine.collator import Collator
from upweight.engine.kernels.devices import kernels_for, reuse_freed_memory
from upweight.engine.kernels.feed_forward import fuse_feed_forward
from upweight.engine.kernels.lora import fuse_lora
from upweight.engine.kernels.norm import fuse_norms
from upweight.engine.kernels.rotary import fuse_rotary
from upweight.engine.padded import padded_engine
from upweight.engine.plain import PlainEngine, text_decoder
from upweight.engine.rope_scaling import scale_rope_by_row, switch_length
from upweight.engine.seq2seq import Seq2SeqEngine
from upweight.errors import UserError

# An architecture can break packing in ways that show only on long rows, so each one listed here
# has been read, and has a parity test.
FAST_CAUSAL = frozenset(
    {"gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"}
    | {"gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"}
    | {"gpt_oss", "ministral3", "mixtral", "qwen3_moe"}
)
FAST_SEQ2SEQ = frozenset({"bart", "t5"})
FAST_VISION = frozenset({"idefics3", "llava"})
"""These only put an image's vectors among the embeddings of an ordinary causal model."""
FAST_ON_TEXT = frozenset({"gemma3", "gemma4", "gemma4_unified", "mistral3"})
"""Multimodal models that are an ordinary causal model as long as they are given only text."""

log = logging.getLogger(__name__)


class MultimodalEngine:
    """Packs batches of text, and hands a batch with an image to a padded engine.

    Gemma's image tokens see each other in both directions, by masks that only the model knows.
    """

    def __init__(self, packed: Engine, padded: Engine) -> None:
        self.collator = packed.collator
        self._packed, self._padded = packed, padded

    def cost(self, groups: Sequence[Group]) -> int:
        return self.part_for(group.prompt for group in groups).cost(groups)

    def completion_states(self, groups: Sequence[Group]) -> CompletionStates:
        return self.part_for(group.prompt for group in groups).completion_states(groups)

    def prompt_states(self, prompts: Sequence[Ids]) -> list[Tensor]:
        return self.part_for(prompts).prompt_states(prompts)

    def part_for(self, prompts: Iterable[Ids]) -> Engine:
        return self._padded if any(min(prompt) < 0 for prompt in prompts) else self._packed


def engine_for(engine: Engine, prompts: Iterable[Ids] = ()) -> Engine:
    """The engine that would really run a batch of these prompts, or of text alone."""
    return engine.part_for(prompts) if isinstance(engine, MultimodalEngine) else engine


def choose_engine(
    collator: Collator, dtype: torch.dtype, plain: bool, router_loss: bool = False
) -> Engine:
    """Unless `plain`, this also fuses the layers of the collator's model, in place."""
    model = collator.model
    if router_loss and not _records_routing(model):
        raise UserError(
            "--router-aux-loss-coef is for a causal mixture of experts that reports its routing, "
            f"and {model.config.model_type} is none. Leave it out."
        )
    scale_rope_by_row(model)
    if plain:
        return PlainEngine(collator, router_loss)
    fuse_lora(model, dtype)
    fuse_feed_forward(model, dtype)
    fuse_norms(model)
    fuse_rotary(model)
    if kernels_for(model.device).is_host:
        reuse_freed_memory()
    if reason := why_not_fast(model):
        log.info("Using padded batches, which are slower: %s.", reason)
        return padded_engine(collator, dtype, router_loss)
    if model.config.is_encoder_decoder:
        return Seq2SeqEngine(collator, dtype)
    packed = CausalEngine(collator, dtype, router_loss)
    if model.config.model_type in FAST_ON_TEXT:
        return MultimodalEngine(packed, padded_engine(collator, dtype, router_loss))
    return packed


def _records_routing(model: Any) -> bool:
    decoder = text_decoder(model)
    has_top_k = getattr(getattr(decoder, "config", None), "num_experts_per_tok", None)
    return bool(has_top_k) and "router_logits" in decoder.can_record_outputs


def why_not_fast(model: Any) -> str | None:
    is_wrapper = model.config.model_type in FAST_VISION | FAST_ON_TEXT
    config = model.config.text_config if is_wrapper else model.config
    known = FAST_SEQ2SEQ if config.is_encoder_decoder else FAST_CAUSAL
    is_builtin = type(model).__module__.startswith(("transformers.", "upweight."))
    if config.model_type not in known or not is_builtin:
        return f"the fast engine does not serve {config.model_type} models exactly"
    if switch_length(config):
        return "this model's rotary embedding changes with the length of the row"
    head = model.get_output_embeddings()
    if isinstance(head, BaseTunerLayer) or hasattr(getattr(head, "weight", None), "quant_state"):
        return "the vocabulary head is adapted or quantized"
    return None
