"""From settings to a `Policy`."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from upweight.data.tokens import TextCodec
from upweight.engine.choice import choose_engine
from upweight.errors import UserError
from upweight.models.adapters import make_trainable
from upweight.models.hardware import Hardware
from upweight.models.policy import Policy
from upweight.models.source import Source
from upweight.models.weights import add_tokens, load_weights, unwrapped
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.prompts import PromptSettings

log = logging.getLogger(__name__)


def build_policy(
    source: Source,
    settings: ModelSettings,
    prompts: PromptSettings,
    training: AdapterSettings | None = None,
) -> Policy:
    """Without `training`, every weight is frozen."""
    if source.is_classifier:
        raise UserError(
            f"{settings.model} is a classifier, and cannot write. "
            "Give a language model here, and a classifier as --reward hf:MODEL."
        )
    return _build(source, settings, prompts, training)


def _build(
    source: Source,
    settings: ModelSettings,
    prompts: PromptSettings,
    training: AdapterSettings | None,
) -> Policy:
    if _sees_ahead(source.config):
        raise UserError(
            f"{settings.model} does not read left to right, so it cannot write. "
            "Give a causal or an encoder-decoder language model."
        )
    hardware = Hardware.choose(settings)
    seq2seq = source.config.is_encoder_decoder
    new_ids = add_tokens(source, training.add_tokens if training else ())
    dtype = torch.float32 if training and training.lora_rank == 0 else hardware.dtype
    auto_class = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    model = load_weights(auto_class, source, settings, hardware, dtype)
    if training:
        model = make_trainable(model, training, "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM", new_ids)
    else:
        model.requires_grad_(False)
    engine = choose_engine(unwrapped(model), hardware.dtype, plain=settings.engine == "plain")
    stop_ids = [*_eos_ids(model.generation_config), *_eos_ids(model.config)]
    return Policy(model, build_codec(source, prompts, stop_ids), engine, hardware)


def build_beside(
    policy: Policy, settings: ModelSettings, training: AdapterSettings | None = None
) -> Policy:
    """Another model that reads the policy's token ids, such as a reference or a critic."""
    source = Source.find(settings)
    added = policy.tokenizer.get_added_vocab()
    source.tokenizer.add_tokens(sorted(added.keys() - source.tokenizer.get_vocab(), key=added.get))
    same_kind = source.config.is_encoder_decoder == policy.codec.encoder_decoder
    if not same_kind or source.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise UserError(
            f"{settings.model} cannot read the policy's tokens. "
            "Choose a model of the same kind, with the same vocabulary."
        )
    build = _build if training else build_policy  # A critic needs only a classifier's trunk.
    return build(source, settings, policy.codec.settings, training)


def build_codec(
    source: Source, settings: PromptSettings, stop_ids: Sequence[int] = ()
) -> TextCodec:
    return TextCodec(
        source.tokenizer,
        _within_context(settings, source),
        encoder_decoder=source.config.is_encoder_decoder,
        stop_ids=stop_ids,
    )


def _eos_ids(config: Any) -> list[int]:
    declared = getattr(config, "eos_token_id", None)
    return [declared] if isinstance(declared, int) else declared or []


def _sees_ahead(config: Any) -> bool:
    """transformers loads BERT and its kin as causal models, with their attention unmasked."""
    if config.is_encoder_decoder:
        return False
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return not getattr(config, "is_decoder", False)
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def _within_context(settings: PromptSettings, source: Source) -> PromptSettings:
    """Lower the token limits until any prompt and answer fit the model's positions."""
    context = source.context
    prompt, answer = settings.max_prompt_tokens, settings.max_completion_tokens
    if context is None:
        return settings
    if source.config.is_encoder_decoder:
        prompt, answer = min(prompt, context), min(answer, context)
    else:
        prompt = min(prompt, context - min(answer, context // 2))
        answer = min(answer, context - prompt)
    if (prompt, answer) != (settings.max_prompt_tokens, settings.max_completion_tokens):
        message = "The model takes %d positions: prompts are held to %d tokens, answers to %d."
        log.info(message, context, prompt, answer)
    return settings.model_copy(
        update={"max_prompt_tokens": prompt, "max_completion_tokens": answer}
    )
