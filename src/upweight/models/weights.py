"""Loading a transformers model, with its adapter, frozen and in eval mode."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from peft import PeftModel
from transformers import BitsAndBytesConfig

from upweight.errors import UserError
from upweight.models.hardware import Hardware
from upweight.models.source import Source, explained
from upweight.settings.model import ModelSettings


def load_weights(
    auto_class: Any,
    source: Source,
    settings: ModelSettings,
    hardware: Hardware,
    dtype: torch.dtype,
    new_head: bool = False,
    expand_4bit: bool = False,
    **options: Any,
) -> Any:
    """With `new_head`, weights outside the trunk may be missing from the checkpoint."""
    if getattr(source.config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if settings.quantize != "none":
        options["quantization_config"] = _quantization(settings, hardware)
    with explained(f"the model {source.base!r}"):
        model, report = auto_class.from_pretrained(
            source.base,
            dtype=dtype,
            device_map={"": hardware.device},
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    missing = sorted(report["missing_keys"])
    if new_head:
        missing = [
            k for k in missing if k.startswith(model.base_model_prefix) and "pooler" not in k
        ]
    if missing:
        raise UserError(
            f"{source.base} lacks weights that a {type(model).__name__} needs, such as "
            f"{missing[0]}. Choose a model of that kind."
        )
    if expand_4bit and settings.quantize != "none":
        model.dequantize()
    for layer in model.modules():
        # In eval mode bitsandbytes repacks 4-bit weights for a CPU kernel that has no backward
        # pass, after which every gradient is silently zero.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    _grow_vocabulary(model, len(source.tokenizer))
    if source.adapter:
        with explained(f"the adapter {source.adapter!r}"):
            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=True)
    return model.eval()


def add_tokens(source: Source, tokens: Sequence[str]) -> list[int]:
    """Add `tokens` to the tokenizer, and return the ids of those that are new."""
    known = len(source.tokenizer)
    source.tokenizer.add_tokens(list(tokens))
    return list(range(known, len(source.tokenizer)))


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT model. The adapter's layers stay in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _quantization(settings: ModelSettings, hardware: Hardware) -> Any:
    if find_spec("bitsandbytes") is None:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantize,
        bnb_4bit_use_double_quant=settings.double_quantize,
        bnb_4bit_compute_dtype=hardware.dtype,
    )


@torch.no_grad()
def _grow_vocabulary(model: Any, size: int) -> None:
    """New rows start at the mean of the old, so every load of the model starts alike."""
    known = len(model.get_input_embeddings().weight)
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer is not None:
            layer.weight[known:] = layer.weight[:known].float().mean(0)
