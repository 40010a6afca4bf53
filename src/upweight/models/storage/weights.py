"""Loading a transformers model, with its adapter, in eval mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import (
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from upweight.engine.hardware import Hardware
from upweight.errors import UserError
from upweight.models.layers.adapters import classifier_parts
from upweight.models.layers.experts import expert_weights
from upweight.models.layers.fusion_t5 import (
    FUSION_LAYERS,
    T5ForMultimodalGeneration,
    is_fusion_weight,
)
from upweight.models.storage.fusion_loading import fusion_options
from upweight.models.storage.quantization import (
    avoid_4bit_cpu_kernel,
    dequantize_model,
    quantization_config,
    warn_if_mostly_unquantized,
)
from upweight.models.storage.signature import require_same_base
from upweight.models.storage.source import ModelSource, explained, load_checkpoint
from upweight.settings.model import ModelSettings

_CLASSIFIER_LAYERS = r"(.*\.)?pooler|(pre_)?classifier|classification_head|score|head"


def load_model(
    source: ModelSource,
    settings: ModelSettings,
    hardware: Hardware,
    dtype: torch.dtype,
    feature_width: int | None = None,
    as_classifier: bool = False,
    dequantize: bool = False,
    **options: Any,
) -> Any:
    """A generative model, or a classifier whose head may be missing from the checkpoint.

    With `feature_width`, a plain T5 gains fusion layers. `options` go to `from_pretrained`.
    """
    auto_class = AutoModelForSequenceClassification if as_classifier else source.auto_class
    if not as_classifier and (fusion := fusion_options(source, feature_width)):
        auto_class, options = T5ForMultimodalGeneration, options | fusion
    if getattr(source.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if settings.quantize != "none":
        skipped = [_CLASSIFIER_LAYERS] if as_classifier else None
        if auto_class is T5ForMultimodalGeneration:
            skipped = [rf"encoder\.({'|'.join(FUSION_LAYERS)})", "lm_head"]
        options["quantization_config"] = quantization_config(settings, hardware.dtype, skipped)
    # A model that is to be sharded stays on the host, and only its shards go to the device.
    options |= {"dtype": dtype, "device_map": {"": "cpu" if hardware.sharded else hardware.device}}
    trusted = settings.trust_remote_code
    with explained(f"the model {source.base!r}"):
        model, missing = load_checkpoint(auto_class, source.base, trusted, **options)
    if as_classifier:
        missing = [
            k for k in missing if k.startswith(model.base_model_prefix) and "pooler" not in k
        ]
    if options.get("fusion_is_new"):
        model.encoder.start_fusion()
        missing = [key for key in missing if not is_fusion_weight(key)]
    if missing:
        raise UserError(
            f"{source.base} lacks weights that a {type(model).__name__} needs, such as "
            f"{missing[0]}. Choose a model of that kind."
        )
    if dequantize and getattr(model, "is_quantized", False):
        dequantize_model(model)
    elif settings.quantize != "none":
        warn_if_mostly_unquantized(model)
    avoid_4bit_cpu_kernel(model)
    _grow_vocabulary(model, len(source.tokenizer))
    if source.adapter:
        if not settings.base_model:
            require_same_base(source.adapter, source.base)
        with explained(f"the adapter {source.adapter!r}"):
            model = _load_adapter(model, source.adapter, source.base, as_classifier)
    return model.eval()


def add_tokens(source: ModelSource, tokens: Sequence[str]) -> list[int]:
    """Add `tokens` to the tokenizer, and return the ids of those that are new."""
    known = len(source.tokenizer)
    source.tokenizer.add_tokens(list(tokens))
    return list(range(known, len(source.tokenizer)))


def replace_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Overwrite every parameter but the LM head. Tied copies in `weights` are ignored."""
    own = {name: weight for name, weight in model.named_parameters() if "lm_head" not in name}
    for name in sorted(own.keys() | set(filter(is_fusion_weight, weights))):
        if name not in own or name not in weights or weights[name].shape != own[name].shape:
            raise UserError(
                f"The critic's weights do not fit {model.name_or_path}: they differ in {name}. "
                "Give the model and the --image-features that it was trained with."
            )
        own[name].data.copy_(weights[name])


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model. The adapter's layers stay in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


@torch.no_grad()
def _grow_vocabulary(model: Any, size: int) -> None:
    """New rows start at the mean of the old, so every load of the model starts alike."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    if size <= len(embedding):
        return

    def grown(rows: Tensor) -> Tensor:
        mean = rows.float().mean(0, keepdim=True).to(rows.dtype)
        return torch.cat([rows, mean.repeat_interleave(size - len(rows), dim=0)])

    if model.config.is_encoder_decoder and "decoder" in model.config.sub_configs:
        raise UserError(
            "This model's encoder and decoder each have a vocabulary, and cannot take more tokens. "
            "Use its own tokenizer, without --add-tokens."
        )
    parts = head.named_parameters() if head else []
    own = {name: grown(rows) for name, rows in parts if rows is not embedding}
    rows = grown(embedding)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.get_input_embeddings().weight.copy_(rows)
    # As new parameters, because resizing ties Flan-T5's own head to its embedding.
    for name, rows in own.items():
        setattr(model.get_output_embeddings(), name, nn.Parameter(rows))


def _load_adapter(model: Any, adapter: str, base: str, is_classifier: bool) -> Any:
    """Refuses an adapter that fits only in part. It is left trainable, and names `base`."""
    config = PeftConfig.from_pretrained(adapter)
    config.base_model_name_or_path = base
    stored = load_peft_weights(adapter, device="cpu")
    if expert_weights(model) and not getattr(config, "target_parameters", True):
        # PEFT would take a shared expert's `up_proj` to mean the fused experts too.
        layers = {key.partition(".lora_")[0] for key in stored if ".lora_" in key}
        names = {layer.removeprefix("base_model.model.") for layer in layers}
        if names <= dict(model.named_modules()).keys():
            config.target_modules = names
    try:
        if is_classifier and config.task_type != "SEQ_CLS":
            return _with_new_head(model, config, stored)
        model = PeftModel.from_pretrained(
            model, adapter, config=config, is_trainable=True, strict_adapter_check="error"
        )
    except (RuntimeError, KeyError, ValueError) as error:
        raise UserError(
            f"The adapter {adapter} does not fit {base} as a {type(model).__name__}: "
            f"{' '.join(str(error).split())[:200]}\n"
            "Name its own model with --base-model, or merge it first (upweight export --merge)."
        ) from error
    # Other trainers store whole embeddings with an adapter, which must then stay with it.
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.saves_embeddings = bool(stored.keys() - own.keys())
    return model


def _with_new_head(model: Any, config: Any, stored: dict[str, Any]) -> Any:
    """A language model's adapter, continued under a classifier's head."""
    config.task_type, config.inference_mode = "SEQ_CLS", False
    config.modules_to_save = classifier_parts(model)
    model = get_peft_model(model, config)
    fresh = get_peft_model_state_dict(model, save_embedding_layers=False)
    if stray := sorted(stored.keys() - fresh.keys()):
        raise ValueError(f"there is no place for {stray[0]}")
    set_peft_model_state_dict(model, fresh | stored)
    return model
