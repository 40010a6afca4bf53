"""A reward model in training."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from upweight.engine.classifier import PackedClassifier
from upweight.engine.hardware import Hardware
from upweight.engine.kernels.lora import fuse_lora
from upweight.engine.rope_scaling import scale_rope_by_row
from upweight.models.layers.adapters import make_trainable
from upweight.models.layers.token_rows import TokenRows
from upweight.models.storage.quantization import require_trainable
from upweight.models.storage.source import ModelSource
from upweight.models.storage.weights import add_tokens, load_model, unwrapped
from upweight.runtime.processes import in_turn
from upweight.runtime.shards import shard
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.prompts import PromptSettings


@dataclass(frozen=True)
class Scorer:
    """A transformers sequence classifier with one output, ready to train."""

    model: Any
    tokenizer: Any
    hardware: Hardware
    packed: PackedClassifier | None


class ScorerSettings(PromptSettings, AdapterSettings, ModelSettings):
    """Which model to load as a reward model, and how much text it reads."""


def build_scorer(source: ModelSource, settings: ScorerSettings, regression: bool) -> Scorer:
    require_trainable(source)
    hardware = Hardware.choose(settings, source.config)
    load = partial(_load, source, settings, hardware, regression)
    return in_turn(load) if hardware.sharded else load()


def _load(
    source: ModelSource, settings: ScorerSettings, hardware: Hardware, regression: bool
) -> Scorer:
    tokenizer = source.tokenizer
    new_ids = add_tokens(source, settings.add_tokens)
    # Stored with the tokenizer, so that the reward later reads text as it was trained to.
    tokenizer.model_max_length = min(
        settings.prompt_limit + settings.completion_limit,
        tokenizer.model_max_length,
        source.context or tokenizer.model_max_length,
    )
    dtype = torch.float32 if settings.lora_rank == 0 else hardware.dtype
    model = load_model(source, settings, hardware, dtype, as_classifier=True, num_labels=1)
    model.config.problem_type = "regression" if regression else None
    model = make_trainable(model, settings, "SEQ_CLS", TokenRows(new_ids))
    scale_rope_by_row(model)
    packed = None
    if settings.engine != "plain":
        fuse_lora(model, hardware.dtype)
        packed = PackedClassifier.of(unwrapped(model))
    if hardware.sharded:
        shard(model, hardware.device, hardware.dtype)
    return Scorer(model, tokenizer, hardware, packed)
