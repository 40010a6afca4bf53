"""Choosing which weights train: all of them, a new LoRA adapter, or one trained before."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.attention import attention_as
from upweight.errors import UserError
from upweight.models.layers.experts import (
    answers_to,
    expert_lora_options,
    expert_weights,
    is_router,
)
from upweight.models.layers.fusion_t5 import FUSION_LAYERS, is_fusion_weight
from upweight.models.layers.token_rows import TokenRows, is_named
from upweight.settings.model import AdapterSettings

DEFAULT_RANK = 16
ALL_LAYERS = "all"
_REMEDY = "Name the layers with --lora-targets, or use --lora-rank 0."


def make_trainable(model: Any, settings: AdapterSettings, task: str, tokens: TokenRows) -> Any:
    """`task` is PEFT's task type. An adapter also trains the embeddings of `tokens`."""
    continued = isinstance(model, PeftModel)
    if settings.lora_rank == 0:
        if settings.dora:
            raise UserError("--dora is for an adapter. Leave it out, or --lora-rank 0.")
        if getattr(model, "is_quantized", False):
            raise UserError("This model is stored quantized, so it needs a --lora-rank above 0.")
        model = merged(model) if continued else model
        for name, weight in model.named_parameters():
            # What is never saved, such as Marian's sinusoids, must not change.
            weight.requires_grad_(name not in (model._keys_to_ignore_on_save or ()))
    elif continued:
        _require_same_adapter(model, settings, tokens.new)
        tokens.extend(model)
    else:
        model = _add_lora(model, settings, task, tokens)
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
    """The model with its adapter folded into its weights."""
    base = model.get_base_model()
    places = [(m, m._parameters.get("weight")) for m in base.modules()]
    uses = Counter(weight for _, weight in places if weight is not None)
    # Merged into a tied weight, one layer's update would reach every layer that shares it.
    if any(uses[weight] > 1 for weight in _adapted_weights(base)):
        for module, weight in places:
            if uses[weight] > 1:
                module.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
        base.config.get_text_config().tie_word_embeddings = base.config.tie_word_embeddings = False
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


def _adapted_weights(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) and not isinstance(module, TrainableTokensLayer):
            yield from module.get_base_layer().parameters(recurse=False)
        elif isinstance(module, ModulesToSaveWrapper):
            yield from module.parameters()


def _dropouts(model: nn.Module) -> list[nn.Module]:
    return [module.lora_dropout for module in model.modules() if isinstance(module, LoraLayer)]


def _add_lora(model: Any, settings: AdapterSettings, task: str, tokens: TokenRows) -> Any:
    layers, weights = _targets(model, settings)
    to_save = classifier_parts(model) if task == "SEQ_CLS" else None
    if _has_new_fusion(model):  # New layers are trained in full.
        to_save = list(FUSION_LAYERS)
        layers = [name for name in layers if not is_fusion_weight(name)]
    layers, token_indices = tokens.plan(model, layers)
    rank = settings.lora_rank or DEFAULT_RANK
    alpha = settings.lora_alpha or 2 * rank
    options = {"lora_dropout": settings.lora_dropout}
    config = LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=alpha,
        use_dora=settings.dora,
        target_modules=layers,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=token_indices,
        modules_to_save=to_save,
        **(expert_lora_options(weights, rank, alpha) if weights else options),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*a tied layer is part of")  # `merged` unties it.
            return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {error}\n{_REMEDY}") from error


def _targets(model: Any, settings: AdapterSettings) -> tuple[list[str], list[str]]:
    """The layers to adapt, and the weights of experts and routers, which are in no such layer."""
    everywhere = ALL_LAYERS in settings.lora_targets
    named = [target for target in settings.lora_targets if target != ALL_LAYERS]
    experts = expert_weights(model)
    layers, weights = [], [w for w in experts if any(answers_to(w, target) for target in named)]
    for target in named:  # PEFT is content if any one of them exists.
        if any(is_named(name, target) and not is_router(m) for name, m in model.named_modules()):
            layers.append(target)
        elif not any(answers_to(weight, target) for weight in weights):
            raise UserError(f"The model has no layer called {target!r}. {_REMEDY}")
    if everywhere or not named:
        return [*layers, *_linear_layers(model, everywhere)], experts
    return layers, weights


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
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_router(module)
    }
    part = model.get_decoder() if _is_multimodal(model) else model.base_model
    backbone = set((model if everywhere else part).modules())
    # Other hybrids have such a layer too, but PEFT refuses only this one's.
    left_out = ("mamba.out_proj",) if model.config.model_type == "falcon_h1" else _NEVER_CALLED
    return [
        name
        for name, module in layers.items()
        if module in backbone and "pooler" not in name and not name.endswith(left_out)
    ]


# State-space layers, and torch's own attention, pass these weights straight to their kernels.
_NEVER_CALLED = ("mixer.out_proj", "mixer.dt_proj", "head.attention.out_proj")


def _require_same_adapter(model: Any, settings: AdapterSettings, new_ids: Sequence[int]) -> None:
    config = model.active_peft_config
    changes = {
        "--lora-rank": settings.lora_rank not in (None, getattr(config, "r", None)),
        "--lora-alpha": settings.lora_alpha not in (None, getattr(config, "lora_alpha", None)),
        "--lora-targets": not all(
            isinstance(model.get_output_embeddings(), LoraLayer)
            if target == ALL_LAYERS
            else any(name.endswith(target) for name in config.target_modules)
            or any(
                answers_to(name, target)
                for name in getattr(config, "target_parameters", None) or ()
            )
            for target in settings.lora_targets
        ),
        "--dora": settings.dora and not getattr(config, "use_dora", False),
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
