"""Choosing which weights train: all of them, a new LoRA adapter, or one trained before."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.attention import attention_as
from upweight.errors import UserError
from upweight.settings.model import AdapterSettings
from upweight.vision.fusion import FUSION_LAYERS, is_fusion_weight

DEFAULT_RANK = 16
ALL_LAYERS = "all"


def make_trainable(model: Any, settings: AdapterSettings, task: str, new_ids: Sequence[int]) -> Any:
    """`task` is PEFT's task type. `new_ids` are added tokens, whose embeddings train too."""
    continued = isinstance(model, PeftModel)
    if settings.lora_rank == 0:
        if getattr(model, "is_quantized", False):
            raise UserError("This model is stored quantized, so it needs a --lora-rank above 0.")
        model = merged(model) if continued else model
        for name, weight in model.named_parameters():
            # What is never saved, such as Marian's sinusoids, must not change.
            weight.requires_grad_(name not in (model._keys_to_ignore_on_save or ()))
    elif continued:
        _require_same_adapter(model, settings, new_ids)
    else:
        model = _add_lora(model, settings, task, new_ids)
    for parameter in trainable(model).values():
        parameter.data = parameter.data.float()
    for module in model.modules():
        if isinstance(module, LoraLayer):
            for name in module.lora_dropout:
                module.lora_dropout[name] = nn.Dropout(settings.lora_dropout)
        # transformers checkpoints only in train mode, which would also turn dropout on.
        if settings.activation_checkpointing and isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(_checkpointed, model.config, module, module.forward)
    return model.eval()


def merged(model: Any) -> Any:
    """An adapted head is untied first, or its update would change the embedding too."""
    head = model.get_output_embeddings()
    if isinstance(head, LoraLayer):
        layer = head.get_base_layer()
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        model.config.get_text_config().tie_word_embeddings = False
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@contextmanager
def lora_dropout(model: nn.Module, on: bool = True) -> Iterator[None]:
    """Turn the adapter's dropout on. The model's own always stays off."""
    modes = {dropout: dropout.training for dropout in _dropouts(model)}
    for dropout in modes:
        dropout.train(on)
    try:
        yield
    finally:
        for dropout, was_on in modes.items():
            dropout.train(was_on)


def classifier_parts(model: Any) -> list[str]:
    """The head and pooler, which may start at random, and so are trained and saved in full."""
    pooler = ["pooler"] if getattr(model.base_model, "pooler", None) is not None else []
    return pooler + [
        name
        for name, part in model.named_children()
        if part is not model.base_model and list(part.parameters())
    ]


def _dropouts(model: nn.Module) -> list[nn.Module]:
    return [module.lora_dropout for module in model.modules() if isinstance(module, LoraLayer)]


def _add_lora(model: Any, settings: AdapterSettings, task: str, new_ids: Sequence[int]) -> Any:
    remedy = "Name the layers with --lora-targets, or use --lora-rank 0."
    everywhere = ALL_LAYERS in settings.lora_targets
    named = [target for target in settings.lora_targets if target != ALL_LAYERS]
    for target in named:  # PEFT is content if any one of them exists.
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise UserError(f"The model has no layer called {target!r}. {remedy}")
    targets = [*named, *_linear_layers(model, everywhere)] if everywhere or not named else named
    to_save = classifier_parts(model) if task == "SEQ_CLS" else None
    if _has_new_fusion(model):  # New layers are trained in full.
        to_save = list(FUSION_LAYERS)
        targets = [name for name in targets if not is_fusion_weight(name)]
    rank = settings.lora_rank or DEFAULT_RANK
    config = LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=settings.lora_alpha or 2 * rank,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_token_rows(model, new_ids) if new_ids else None,
        modules_to_save=to_save,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*a tied layer is part of")  # `merged` unties it.
            return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {error}\n{remedy}") from error


def _has_new_fusion(model: Any) -> bool:
    return getattr(model, "fusion_is_new", False)


def _is_multimodal(model: Any) -> bool:
    return hasattr(model.config, "text_config") and not model.config.is_encoder_decoder


def _linear_layers(model: Any, everywhere: bool) -> list[str]:
    """Every linear layer whose forward pass is really called, by default only in the backbone."""
    head = None if everywhere else model.get_output_embeddings()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
    part = model.get_decoder() if _is_multimodal(model) else model.base_model
    backbone = set((model if everywhere else part).modules())
    return [
        name
        for name, module in layers.items()
        if module in backbone and "pooler" not in name and not name.endswith(_NEVER_CALLED)
    ]


# State-space layers, and torch's own attention, pass these weights straight to their kernels.
_NEVER_CALLED = ("mixer.out_proj", "mixer.dt_proj", "head.attention.out_proj")


def _token_rows(model: Any, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return list(ids)
    return {
        name: list(ids) for name, module in model.named_modules() if module in (embedding, head)
    }


def _require_same_adapter(model: Any, settings: AdapterSettings, new_ids: Sequence[int]) -> None:
    config = model.active_peft_config
    changes = {
        "--lora-rank": settings.lora_rank not in (None, getattr(config, "r", None)),
        "--lora-alpha": settings.lora_alpha not in (None, getattr(config, "lora_alpha", None)),
        "--lora-targets": not all(
            isinstance(model.get_output_embeddings(), LoraLayer)
            if target == ALL_LAYERS
            else any(name.endswith(target) for name in config.target_modules)
            for target in settings.lora_targets
        ),
        "--add-tokens": bool(new_ids),
        "--image-features": _has_new_fusion(model) and not config.modules_to_save,
    }
    if changed := [name for name, differs in changes.items() if differs]:
        raise UserError(
            f"{changed[0]} cannot change an adapter that is being continued. Leave it out, or "
            "start from a merged model (upweight export RUN --merge)."
        )


def _checkpointed(
    config: Any, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # An encoder, a decoder and a vision tower may each have a configuration of their own.
    config = next((part.config for part in layer.modules() if hasattr(part, "config")), config)
    attention = config._attn_implementation
    is_dropping = any(dropout.training for dropout in _dropouts(layer))

    def run(*inputs: Any) -> Any:
        # The backward pass runs this again, when attention and dropout have been switched back.
        with attention_as(attention, config), lora_dropout(layer, is_dropping):
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
