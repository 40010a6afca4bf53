"""From settings to a `Policy`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForImageTextToText

from upweight.data.records import Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.alignment import Alignment
from upweight.engine.base import Engine
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import choose_engine, engine_for
from upweight.engine.collator import Collator
from upweight.engine.decode.graphs import CheckedCapture, capture_on_cuda
from upweight.engine.decode.scheduler import Static
from upweight.engine.hardware import Hardware
from upweight.engine.kernels.devices import kernels_for
from upweight.errors import UserError
from upweight.models.layers.adapters import make_trainable, trainable
from upweight.models.layers.fusion_t5 import T5ForMultimodalGeneration
from upweight.models.layers.token_rows import Shapes, TokenRows
from upweight.models.layers.written_tokens import WrittenTokens
from upweight.models.policy import Policy
from upweight.models.storage.fusion_loading import fusion_options
from upweight.models.storage.quantization import require_trainable
from upweight.models.storage.source import ModelSource, eos_ids
from upweight.models.storage.weights import add_tokens, load_model, replace_weights, unwrapped
from upweight.models.vision.codec import VisionCodec
from upweight.models.vision.collator import FusionCollator, VisionCollator
from upweight.models.vision.feature_store import FeatureStore
from upweight.models.vision.features import FeatureSource, feature_source
from upweight.models.vision.image_tokens import FusionCodec, refuse_without_features
from upweight.runtime.cache import Cache
from upweight.runtime.processes import in_turn
from upweight.runtime.terminal import counted
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.prompts import PromptSettings

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Blueprint:
    """What a policy is built from. `build_policy` and `build_auxiliary` describe the fields."""

    source: ModelSource
    settings: ModelSettings
    training: AdapterSettings | None
    store: FeatureStore
    features: FeatureSource | None
    examples: Sequence[Example] = ()
    resumed: Shapes | None = None
    weights: Mapping[str, Tensor] | None = None


def build_policy(
    source: ModelSource,
    settings: ModelSettings,
    prompts: PromptSettings,
    training: AdapterSettings | None = None,
    cache: Cache | None = None,
    examples: Sequence[Example] = (),
    resumed: Shapes | None = None,
) -> Policy:
    """Without `training`, every weight is frozen. Image features are kept in the `cache`.

    `examples` are those to train on, which show the tokens that the model must learn to write.
    `resumed` has the shapes of the weights that a resumed run trained so far.
    """
    _refuse_classifier(source, settings)
    if resumed and source.auto_class is AutoModelForImageTextToText:
        source = ModelSource.find(settings, resumed)  # It may have trained only the text class.
    store = FeatureStore(cache.folder if cache else None)
    features = feature_source(settings, store)
    blueprint = _Blueprint(source, settings, training, store, features, examples, resumed)
    return _build(blueprint, prompts)


def build_auxiliary(
    policy: Policy,
    settings: ModelSettings,
    training: AdapterSettings | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> Policy:
    """Another model that reads the policy's token ids, such as a reference or a critic.

    `weights` replace the model's own.
    """
    # A second copy of the policy's model, such as a critic, gets layers of the same names.
    is_copy = settings.model == policy.model.name_or_path
    source = ModelSource.find(settings, trainable(policy.model) if is_copy else ())
    collator, added = policy.engine.collator, policy.tokenizer.get_added_vocab()
    source.tokenizer.add_tokens(sorted(added.keys() - source.tokenizer.get_vocab(), key=added.get))
    lacks_vision = isinstance(collator, VisionCollator) and not source.processor
    is_other_kind = lacks_vision or source.config.is_encoder_decoder != policy.codec.encoder_decoder
    vocabulary = policy.tokenizer.get_vocab()
    if is_other_kind or source.tokenizer.get_vocab() != vocabulary:
        raise UserError(
            f"{settings.model} cannot read the policy's tokens. "
            "Choose a model of the same kind, with the same vocabulary."
        )
    if not training:  # A critic needs only a classifier's backbone.
        _refuse_classifier(source, settings)
    store = collator.store if isinstance(collator, VisionCollator) else FeatureStore(None)
    features = collator.features if isinstance(collator, FusionCollator) else None
    blueprint = _Blueprint(source, settings, training, store, features, weights=weights)
    other = _build(blueprint, policy.codec.settings)
    other.codec.pictures = policy.codec.pictures
    if policy.decoder.spare_ids is not None or other.decoder.spare_ids is not None:
        other.alignment = Alignment(tokens=max(vocabulary.values()) + 1)
    return other


def _refuse_classifier(source: ModelSource, settings: ModelSettings) -> None:
    if source.is_classifier:
        raise UserError(
            f"{settings.model} is a classifier, and cannot write. "
            "Give a language model here, and a classifier as --reward hf:MODEL."
        )


def _build(blueprint: _Blueprint, prompts: PromptSettings) -> Policy:
    """Does all that needs no weights first, since sharded processes load those one at a time."""
    source, training, features = blueprint.source, blueprint.training, blueprint.features
    if _is_bidirectional(source.config):
        raise UserError(
            f"{blueprint.settings.model} does not read left to right, so it cannot write. "
            "Give a causal or an encoder-decoder language model."
        )
    if training and blueprint.resumed is None:  # One that resumes has shown that it trains.
        require_trainable(source)
    hardware = Hardware.choose(blueprint.settings, source.config)
    new_ids = add_tokens(source, training.add_tokens if training else ())
    is_fusion = bool(fusion_options(source, features.width if features else None))
    codec, written = _codec(source, prompts, is_fusion, features), None
    if blueprint.examples and training and training.lora_rank != 0:
        written = WrittenTokens.of(codec, blueprint.examples, training.add_tokens)
    tokens = TokenRows(new_ids, written, blueprint.resumed)
    load = partial(_load, blueprint, hardware, codec, tokens)
    return in_turn(load) if hardware.sharded else load()


def _load(blueprint: _Blueprint, hardware: Hardware, codec: TextCodec, tokens: TokenRows) -> Policy:
    settings, training, features = blueprint.settings, blueprint.training, blueprint.features
    dtype = torch.float32 if training and training.lora_rank == 0 else hardware.dtype
    width = features.width if features else None
    model = load_model(blueprint.source, settings, hardware, dtype, width)
    if training:
        model = make_trainable(model, training, blueprint.source.peft_task, tokens)
    else:
        model.requires_grad_(False)
    if blueprint.weights:
        replace_weights(model, blueprint.weights)
    collator = Collator(inner := unwrapped(model))
    if isinstance(codec, VisionCodec):
        collator = VisionCollator(inner, codec, hardware, blueprint.store)
    elif features:
        collator = FusionCollator(inner, codec, features)
    router_loss = bool(blueprint.examples and training and training.router_aux_loss_coef)
    engine = choose_engine(collator, hardware.dtype, settings.engine == "plain", router_loss)
    return Policy(model, codec, engine, hardware, _static_mode(engine, hardware, settings))


def _static_mode(engine: Engine, hardware: Hardware, settings: ModelSettings) -> Static | None:
    is_asked, engine = settings.engine == "static", engine_for(engine)
    if isinstance(engine, CausalEngine) and not hardware.sharded:
        if kernels_for(hardware.device).graphs:
            return Static(CheckedCapture(capture_on_cuda))
        return Static() if is_asked else None
    if is_asked:
        log.info(
            "--engine static is ignored: it needs an unsharded causal model on the fast engine."
        )
    return None


def build_codec(model: Any, source: ModelSource, settings: PromptSettings) -> TextCodec:
    """`model` may be None, where only tokens are wanted and no weights have been loaded."""
    return _codec(source, settings, isinstance(model, T5ForMultimodalGeneration), None)


def _codec(
    source: ModelSource, settings: PromptSettings, is_fusion: bool, features: FeatureSource | None
) -> TextCodec:
    settings = _within_context(settings, source)
    stop_ids = [*eos_ids(source.generation_config), *eos_ids(source.config)]
    options = {"encoder_decoder": source.config.is_encoder_decoder, "stop_ids": stop_ids}
    options["context"] = source.context
    if source.processor:
        declared = (getattr(source.config, name, None) for name in _PLACEHOLDERS)
        placeholders = [token for token in declared if token is not None]
        return VisionCodec(source.processor, settings, placeholders, **options)
    if is_fusion:
        check = features.check if features else refuse_without_features
        return FusionCodec(source.tokenizer, settings, check=check, **options)
    return TextCodec(source.tokenizer, settings, **options)


def _is_bidirectional(config: Any) -> bool:
    """transformers loads BERT and its kin as causal models, with their attention unmasked."""
    if config.is_encoder_decoder:
        return False
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return not getattr(config, "is_decoder", False)
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def _within_context(settings: PromptSettings, source: ModelSource) -> PromptSettings:
    """Lower the token limits until any prompt and answer fit the model's positions."""
    context = source.context
    prompt, answer = settings.prompt_limit, settings.completion_limit
    if context is None:
        return settings
    if source.config.is_encoder_decoder:
        prompt, answer = min(prompt, context), min(answer, context)
    else:
        prompt = min(prompt, context - min(answer, context // 2))
        answer = min(answer, context - prompt)
    if (prompt, answer) != (settings.prompt_limit, settings.completion_limit):
        log.info(
            f"The model takes {counted(context, 'position')}: prompts are held to "
            f"{counted(prompt, 'token')}, answers to {answer:,}."
        )
    return settings.model_copy(
        update={"max_prompt_tokens": prompt, "max_completion_tokens": answer}
    )
